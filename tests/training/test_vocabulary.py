from service.training.text.vocabulary import select_shared_words


def test_only_words_of_several_distinct_texts_are_stored():
    texts = ["Refund Okonkwo", "refund okonkwo!", "refund order 88123", "where is order 88123"]
    assert select_shared_words(texts) == ["order", "refund", "!"]
    assert "e42" in select_shared_words([f"error e42 {word}" for word in "abcde"])
