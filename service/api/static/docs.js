// Swagger UI would carry an edited body over to the next content type, for which it is invalid.
const resetBodyPlugin = {
  statePlugins: {
    oas3: {
      wrapActions: {
        setRequestContentType: (setType, { oas3Actions, oas3Selectors }) => (change) => {
          const { pathMethod } = change;
          const previousType = oas3Selectors.requestContentType(...pathMethod);
          if (previousType && previousType !== change.value) {
            oas3Actions.setRetainRequestBodyValueFlag({ value: false, pathMethod });
            oas3Actions.setRequestBodyValue({ value: undefined, pathMethod });
          }
          return setType(change);
        },
      },
    },
  },
};

// The validator is disabled because it would send this server's address to another host.
SwaggerUIBundle({ url: "openapi.json", dom_id: "#docs", validatorUrl: null, plugins: [() => resetBodyPlugin] });
