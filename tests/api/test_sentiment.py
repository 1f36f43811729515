"""The shipped `sentiment` model, on the kinds of text that a small network often misclassifies."""

import pytest

SHORT_NEGATIVE = "The strap is flimsy and the manual is terrible. "
LONG_POSITIVE = (
    "I have used this camera on three trips now. The pictures are sharp and the colours are "
    "lovely. The battery lasts all day, and the menus are easy to learn. "
)
LONG_NEGATIVE = (
    "I ordered this kettle in March. It leaked from the first week and then it stopped working. "
    "Support never answered, so I wasted my money. "
)


@pytest.fixture
def classify_text(text):
    return lambda sentence, **options: text(json={"text": sentence, **options}).json()


@pytest.mark.parametrize(
    ("sentence", "label"),
    [
        ("Would buy again 😍😍😍", "positive"),
        ("The parcel is here 👍🏽", "positive"),
        ("😍😍", "positive"),
        ("👎", "negative"),
        ("The parcel is here 😡", "negative"),
        ("My order came today :(", "negative"),
        ("My order came today :-)", "positive"),
        ("I don't think it is very good", "negative"),
        ("I can't say the soup was tasty.", "negative"),
        ("Used to love it.", "negative"),
        ("I give this hotel one star", "negative"),
        ("I give this hotel five stars", "positive"),
        ("Terrible.", "negative"),
        ("Excellent", "positive"),
        ("Horrible service", "negative"),
        ("2/10", "negative"),
        ("The coq au vin was delicious.", "positive"),
    ],
)
def test_emoji_ratings_and_distant_negation_are_classified(classify_text, sentence, label):
    prediction = classify_text(sentence)
    assert (prediction["label"], prediction["uncertain"]) == (label, False)


@pytest.mark.parametrize("repeat_count", [1, 3, 100])
def test_label_reflects_the_whole_text(classify_text, repeat_count):
    assert classify_text(SHORT_NEGATIVE + LONG_POSITIVE * repeat_count)["label"] == "positive"
    assert (
        classify_text("The colour is lovely. " + LONG_NEGATIVE * repeat_count)["label"]
        == "negative"
    )
    assert classify_text("Great. " + "awful " * 12 * repeat_count)["label"] == "negative"


@pytest.mark.parametrize(
    "sentence",
    [
        "The cable is two metres long.",
        "We had the fish on Thursday.",
        "Does it come with a lid?",
        "Pas bon du tout.",
        "Das Zimmer war sehr schön.",
        "El servicio fue terrible.",
        "🚗",
        "@shop https://example.com/best",
    ],
)
def test_neutral_text_and_other_languages_are_flagged(classify_text, sentence):
    assert classify_text(sentence)["uncertain"]


def test_version_1_prediction_is_unchanged(classify_text):
    prediction = classify_text("The cable is two metres long.", version=1)
    assert (prediction["version"], prediction["label"]) == (1, "negative")
    assert prediction["confidence"] == pytest.approx(0.97, abs=0.01)


@pytest.mark.parametrize("apostrophe", ["&#39;", "\\'", "â€™"])
def test_collected_text_gets_the_answer_of_clean_text(classify_text, apostrophe):
    collected = f"<p>@shop I can{apostrophe}t recommend this kettle https://example.com/love</p>"
    prediction = classify_text(collected, explain=True)
    clean_prediction = classify_text("I can't recommend this kettle")
    assert (prediction["label"], prediction["uncertain"]) == ("negative", False)
    assert prediction["probabilities"] == clean_prediction["probabilities"]
    quotes = [collected[start:end] for start, end in prediction["explanation"]["tokens"]]
    assert quotes == ["I", "ca", f"n{apostrophe}t", "recommend", "this", "kettle"]


def test_version_2_still_reads_markup_literally_and_flags_emoji(classify_text):
    assert classify_text("I can&#39;t recommend this kettle", version=2)["label"] == "positive"
    assert classify_text("😍😍", version=2)["uncertain_reason"] == "unknown_words"
