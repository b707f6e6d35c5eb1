import pytest
from pydantic import ValidationError

from trtcache.preprocess import Preprocess

DUMP = {"size": [224, 224], "resize": "crop", "channel_order": "bgr", "scale": 0.003921569, "mean": 0.5}


@pytest.mark.parametrize(
    "spelling",
    [
        {},
        {"size": 224, "scale": "1/255", "mean": [0.5, 0.5, 0.5], "std": [1, 1, 1]},
        {"size": "224x224", "scale": 1 / 255, "mean": "0.5", "interpolation": "LINEAR", "layout": None},
        {"resize": "Centre-Crop", "channel_order": " BGR", "mean": [0.5], "Pad_Value": 114},
    ],
)
def test_equal_recipes_have_one_dump(spelling):
    assert Preprocess.model_validate(DUMP | spelling).model_dump(exclude_defaults=True, mode="json") == DUMP


def test_a_scale_of_one_is_a_recipe():
    assert Preprocess(scale=1).model_dump(exclude_defaults=True, mode="json") == {"scale": 1.0}
    assert Preprocess(scale=1)
    assert not Preprocess(mean=-0.0, resize="stretch")


def test_a_whole_dump_is_read_back():
    recipe = Preprocess(size=[2, 4], scale=1, mean=[123.675, 116.28, 103.53])
    assert recipe.mean == (123.675, 116.28, 103.53)
    assert Preprocess.model_validate_json(recipe.model_dump_json()) == recipe


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ({"normalize": True}, "Extra inputs"),
        ({"size": [3, 224, 224]}, "height, width"),
        ({"size": 0}, "greater than or equal to 1"),
        ({"mean": [1, 2]}, "one number, or three"),
        ({"mean": "nan"}, "finite"),
        ({"scale": "1/0"}, "not a number"),
        ({"scale": True}, "not a number"),
        ({"scale": 255}, "1/255"),
        ({"std": [1, 0, 1]}, "above 0"),
        ({"pad_value": 0}, "unless resize is letterbox"),
        ({"shorter_side": 256}, "unless resize is crop"),
    ],
)
def test_mistakes_are_refused(recipe, message):
    with pytest.raises(ValidationError, match=message):
        Preprocess.model_validate(recipe)
