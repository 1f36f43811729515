"""A tiny random encoder, in the form of a downloaded one."""

import torch

ENGLISH_WORDS = "great superb awful dire the food was soup today our very storm wind rain ##s"


def save_teacher(directory, words=ENGLISH_WORDS):
    """Save an encoder in which "superb" and "great", and "dire" and "awful", share a vector."""
    from transformers import BertConfig, BertModel, BertTokenizer

    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", *words.split()]
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    model = BertModel(BertConfig(vocab_size=len(tokens), num_hidden_layers=1, **sizes))
    embeddings = model.get_input_embeddings().weight.data.normal_()
    for word, synonym in ("great", "superb"), ("awful", "dire"):
        if word in tokens:
            embeddings[tokens.index(synonym)] = embeddings[tokens.index(word)]
    model.save_pretrained(directory)
    BertTokenizer({token: index for index, token in enumerate(tokens)}).save_pretrained(directory)
    return directory
