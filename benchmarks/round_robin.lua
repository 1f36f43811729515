-- wrk script: send the requests in a file round-robin, and print the totals as JSON.
-- In the file, each raw HTTP request follows a line that holds its length in bytes.
local requests = {}
local index = 0

function init(args)
  local file = assert(io.open(args[1], "rb"))
  for length in file:lines() do
    requests[#requests + 1] = file:read(tonumber(length))
  end
end

function request()
  index = index % #requests + 1
  return requests[index]
end

function done(summary, latency)
  local errors = summary.errors
  print(string.format(
    '{"request_count": %d, "seconds": %f, "median_us": %d, "p99_us": %d, "error_count": %d}',
    summary.requests, summary.duration / 1e6, latency:percentile(50), latency:percentile(99),
    errors.connect + errors.read + errors.write + errors.status + errors.timeout))
end
