"""evalr must treat a model rebuilt from its schema exactly like the application's class."""

from datetime import date
from enum import Enum, IntEnum, StrEnum
from typing import Annotated, Literal

import pytest
from artifactr import core
from artifactr.evals import TaskCompletion
from evalr.core import canonical_fields, score_configs
from evalr.dspy import DspyJudge
from evalr.measures import Transcript
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, PositiveInt, ValidationError, create_model

from app.catalog.schema_models import rebuild_model
from tests.harness.simulation import Rating


class Tone(StrEnum):
    """How it sounds."""

    WARM = "warm"
    COLD = "very cold"


class Level(IntEnum):
    HIGH = 3
    LOW = 1


class Mixed(Enum):
    NONE = "none"
    ONE = 1


class Source(BaseModel):
    url: str


JUDGEABLE_TYPES = [
    (bool, True),
    (str, "text"),
    (int, 0),
    (float, 0.5),
    (PositiveInt, 2),
    (Annotated[int, Field(ge=1, le=5)], 3),
    (Annotated[int, Field(gt=0, lt=10, multiple_of=2, description="Inner")], 4),
    (Annotated[float, Field(gt=0, le=1.5)], 1.0),
    (Annotated[str, Field(min_length=1, max_length=9, pattern="^[a-z]+$")], "word"),
    (Literal["b", "a"], "a"),
    (Literal["a", "b"], "a"),
    (Literal["only"], "only"),
    (Literal[2, 1], 1),
    (Literal["a", None], "a"),
    (Tone, Tone.WARM),
    (Level, Level.LOW),
    (Mixed, Mixed.ONE),
]
UNJUDGEABLE_TYPES = [
    (list[str], []),
    (date, date(2026, 1, 1)),
    (int | str, 1),
    (Source, Source(url="")),
]
SAMPLE_VALUES = [None, True, 0, 1, 2, 3, 4, 11, 0.5, "", "a", "only", "warm", "Word", "a" * 10, []]


@st.composite
def generate_feedback_class(draw, field_types):
    fields = {}
    names = draw(st.permutations(["zeta", "alpha", "model_fit", "b2"]))
    for name in names[: draw(st.integers(1, 4))]:
        annotation, default = draw(st.sampled_from(field_types))
        defaults = [..., default]
        if draw(st.booleans()):
            annotation, defaults = annotation | None, [*defaults, None]
        field_options = draw(st.sampled_from([{}, {"description": "What it is"}]))
        fields[name] = annotation, Field(draw(st.sampled_from(defaults)), **field_options)
    docstring = draw(st.sampled_from([None, "One line.", "Two\n\n    paragraphs.\n    "]))
    return create_model("ReplyQuality", __doc__=docstring, **fields)


def rebuild_from_schema(original):
    return rebuild_model(original.model_json_schema(), "unused")


def validate_value(model, value):
    """Return the validated JSON, or the set of the invalid fields' names."""
    try:
        return model.model_validate(value).model_dump(mode="json")
    except ValidationError as error:
        return {detail["loc"][0] for detail in error.errors()}


@settings(max_examples=150, deadline=None, derandomize=True)
@given(generate_feedback_class(JUDGEABLE_TYPES + UNJUDGEABLE_TYPES))
def test_a_rebuilt_model_has_the_same_score_configs(original):
    assert score_configs(rebuild_from_schema(original)) == score_configs(original)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(generate_feedback_class(JUDGEABLE_TYPES))
def test_a_rebuilt_model_has_the_same_judge_version_and_accepts_the_same_values(original):
    rebuilt_model = rebuild_from_schema(original)

    assert canonical_fields(rebuilt_model) == canonical_fields(original)
    assert (
        DspyJudge(rebuilt_model, inputs=Transcript).version
        == DspyJudge(original, inputs=Transcript).version
    )
    for value in [{}, *(dict.fromkeys(original.model_fields, sample) for sample in SAMPLE_VALUES)]:
        assert validate_value(rebuilt_model, value) == validate_value(original, value)


@pytest.mark.parametrize("original", [Rating, TaskCompletion])
def test_an_applications_class_is_rebuilt_once_and_not_registered_with_artifactr(original):
    rebuilt_model = rebuild_from_schema(original)

    assert (
        DspyJudge(rebuilt_model, inputs=Transcript).version
        == DspyJudge(original, inputs=Transcript).version
    )
    assert rebuilt_model is rebuild_from_schema(original)
    assert core.feedback_types()[original.feedback_type] is original
    assert validate_value(rebuilt_model, {"stars": 1, "completed": True, "quality": 1, "x": 1}) >= {
        "x"
    }


def test_a_schema_that_pydantic_did_not_generate_is_rebuilt():
    properties = {
        "stars": {"type": ["integer", "null"], "minimum": 1, "maximum": 5, "description": "Stars"},
        "share": {"anyOf": [{"type": "number"}, {"type": "null"}], "maximum": 1},
        "code": {"type": "string", "pattern": "^(?!x)"},
        "tree": {"$ref": "#/$defs/Tree"},
    }
    tree = {"anyOf": [{"$ref": "#/$defs/Tree"}, {"type": "null"}]}

    model = rebuild_model({"properties": properties, "$defs": {"Tree": tree}}, "custom")

    assert [
        (config.name, config.minimum, config.maximum, config.description)
        for config in score_configs(model)
    ] == [
        ("custom.stars", 1, 5, "Stars"),
        ("custom.share", None, 1, None),
        ("custom.code", None, None, None),
    ]
    assert validate_value(model, {}) == dict.fromkeys(properties)
