"""Importing CSV and JSON files, and reimporting exports."""

import csv
import gzip
import io
import json
import random

import pytest
from evalr import Dataset
from pydantic import create_model

from app.datasets.imports.uploads import decode_text
from tests.harness.api import assert_problem
from tests.harness.datasets import (
    Grade,
    build_dataset,
    export_dataset,
    import_file,
    list_examples,
    post_file,
    send_simulated_workspace,
)

CANONICAL_CSV = '''id,user_question,score,is_usable,level,flaw,note
a,"Größe, café; “so”",0.5,true,2,too long,
b,"two
lines",1234.5,false,,,"say ""hi"""
'''
EXPECTED_EXAMPLES = [
    (
        "a",
        {"user_question": "Größe, café; “so”"},
        Grade(score=0.5, is_usable=True, level=2, flaw="too long"),
    ),
    ("b", {"user_question": "two\nlines"}, Grade(score=1234.5, is_usable=False, note='say "hi"')),
]
FLAT_OBJECTS = [
    {"id": id, **input, **verdict.model_dump()} for id, input, verdict in EXPECTED_EXAMPLES
]
JSON_LINES = "".join(
    json.dumps({"id": id, "input": input, "verdict": verdict.model_dump()}, ensure_ascii=False)
    + "\n"
    for id, input, verdict in EXPECTED_EXAMPLES
)


def format_csv(delimiter=",", **options):
    """Return `CANONICAL_CSV` rewritten with `delimiter` and other `csv.writer` options."""
    output = io.StringIO()
    csv.writer(output, delimiter=delimiter, **options).writerows(
        csv.reader(io.StringIO(CANONICAL_CSV))
    )
    return output.getvalue()


FILE_VARIANTS = {
    "a BOM": CANONICAL_CSV.encode("utf-8-sig"),
    "UTF-16 with tabs": format_csv("\t").encode("utf-16"),
    "Windows-1252": CANONICAL_CSV.encode("cp1252"),
    "decimal commas": format_csv(";").replace("0.5", "0,5").replace("1234.5", "1.234,5"),
    "Excel's hint": "sep=;\r\n" + format_csv(";"),
    "tabs, and a comma in a heading": format_csv("\t").replace("user_question", "User, question"),
    "semicolons, and a comma in a heading": format_csv(";").replace(
        "user_question", "User, question"
    ),
    "thousands": CANONICAL_CSV.replace("1234.5", '"1,234.5"'),
    "CRLF": CANONICAL_CSV.replace("\n", "\r\n"),
    "CR": CANONICAL_CSV.replace("\n", "\r"),
    "all quoted": format_csv(quoting=csv.QUOTE_ALL),
    "blank rows": "\n" + CANONICAL_CSV.replace("\nb,", "\n\n,,,,,,\n \nb,") + ",,,\n\n",
    "a title": 'Score,,,,,,\nOur "best" ratings; March, 2026\n\n' + CANONICAL_CSV,
    "a title like a header": "Score, March\n\n" + CANONICAL_CSV,
    "other headings": CANONICAL_CSV.replace(
        "id,user_question,score,is_usable", " ID,User Question,SCORE ,Is Usable"
    ),
    "other words": CANONICAL_CSV.replace("true", "YES")
    .replace("false", " FALSE")
    .replace("2,too", "2.0,Too"),
    "empty columns": "".join(f",{row},,\r\n" for row in format_csv().split("\r\n")),
    "a short row": CANONICAL_CSV.replace("too long,", "too long"),
    "gzip": gzip.compress(CANONICAL_CSV.encode()),
    "JSON Lines": JSON_LINES,
    "JSON Lines from Windows": f"\r\n{JSON_LINES}".replace("\n", "\r\n").encode("utf-16"),
    "flat JSON": json.dumps(FLAT_OBJECTS, indent=2),
}


@pytest.fixture
async def api(api):
    """A client whose tenant has the feedback type `grade`."""
    await api.register_feedback_types(Grade)
    return api


async def test_file_variants_import_as_the_same_version(api):
    expected_result = await import_file(api, CANONICAL_CSV, format="csv")
    assert [
        (example["id"], example["input"], Grade(**example["verdict"]))
        for example in await list_examples(api)
    ] == EXPECTED_EXAMPLES

    for variant, file in FILE_VARIANTS.items():
        assert await import_file(api, file) == expected_result, variant


def test_decode_text_is_not_misled_by_the_content():
    rng = random.Random(1)
    cp1252_fragments = [
        "é",
        "Ã©",
        "“",
        "€",
        "½",
        "<b>",
        ";;;",
        "charset=windows-1252 ",
        "coding: utf-8 ",
        " ",
    ]
    for _ in range(300):
        text = "".join(
            rng.choices([*cp1252_fragments, "\u2212", "計", "🚀", "→"], k=rng.randint(1, 9))
        )
        for encoding in ("utf-8", "utf-8-sig", "utf-16"):
            assert decode_text(text.encode(encoding), None) == text
        text = "".join(rng.choices(cp1252_fragments, k=rng.randint(1, 9))) + "ü,1"
        assert decode_text(text.encode("cp1252"), None) == text


async def test_import_accepts_a_megabyte_cell_under_any_content_type(api):
    text = "long, “text”\n" * 80_000
    response = await api.post(
        "/datasets/d/import?feedback_type=grade&format=csv",
        content=f'text,score,is_usable\n"{text}",1,yes',
        headers={"Content-Type": "application/vnd.ms-excel"},
    )
    await api.wait_for_job(response.json())

    assert [example["input"] for example in await list_examples(api)] == [{"text": text}]


HEADER = "id,q,score,is_usable\n"
INVALID_FILES = [
    (HEADER + "a,x,1,yes\n\nb,x,high,yes", "row 4, column `score`: Input should be a valid number"),
    ("Title\nid,q,Score,is_usable\na,x,9999,yes", "row 3, column `Score`: Input should be less"),
    (HEADER + "a,x,1,maybe", "row 2, column `is_usable`: Input should be a valid boolean"),
    (HEADER + "a,x,,yes", "row 2, column `score`: is empty"),
    (HEADER + "a,x,nan,yes", "row 2, column `score`: Input should be a finite number"),
    (HEADER + 'a,x,"1,234",yes', "row 2, column `score`: is `1,234`, which could be a fraction or"),
    ("id;q;score;is_usable\na;x;1.234;yes", "`decimal=point` or `decimal=comma`"),
    (HEADER + "a,x,1,yes\na,y,1,yes", "row 3, column `id`: repeats the id of row 2"),
    (HEADER + " ,x,1,yes", "row 2, column `id`: is empty"),
    (HEADER + "a" * 501 + ",x,1,yes", "row 2, column `id`: is longer than 500 bytes"),
    (HEADER + "a,x,1,5,yes", "row 2, column `5`: has a value but no heading"),
    (HEADER + "a", "row 2, column `q`: is missing"),
    (HEADER + "a,x\x00y,1,yes", "row 2, column `q`: has a NUL"),
    (HEADER + 'a,x,1,yes\nb,"open,1,yes\nc,x,1,yes', "row 3: is not valid CSV"),
    ("id,q,score\na,x,1", "row 1, column `is_usable`: is missing"),
    ("q,Q,score,is_usable\nx,y,1,yes", "row 1, column `Q`: is there twice"),
    ("2nd,score,is_usable\nx,1,yes", "row 1, column `2nd`: names a field of the input"),
    ("score,is_usable\n1,yes", "has 0 input fields"),
    ("a,x,1,yes", "has no header"),
    (HEADER, "has no examples"),
    ("", "is empty"),
    (b"PK\x03\x04...", "save the sheet as CSV"),
    (b"id,q\n\x81\xff", "is not text in UTF-8, UTF-16 or Windows-1252"),
    (JSON_LINES + '{"id": "c", "input"', "line 3: is not valid JSON"),
    (JSON_LINES + "7", "line 3: must be an object"),
    (JSON_LINES.replace("0.5", '"x"'), "line 1, verdict.score: Input should be a valid number"),
    (JSON_LINES.replace('"verdict"', '"label"'), "line 1, label: is not one of"),
    (JSON_LINES.replace("two", "\\ud800"), "line 2, input.user_question: has half of a surrogate"),
    ('{"id": "a", "input": {"a b": 1}}', "input.a b: must start with a letter"),
    ('{"id": "a", "input": "text", "verdict": {}}', "line 1, input: must be an object"),
]


async def test_invalid_file_is_rejected_with_its_row_column_and_cause(api, server):
    for file, expected_detail in INVALID_FILES:
        response = await post_file(api, file)
        assert expected_detail in response.text, file
        assert_problem(response, 422)

    assert await api.list_items("/jobs") == []
    assert not await server.fetch_rows("SELECT FROM examples WHERE tenant = $1", api.tenant)


async def test_file_with_verdicts_is_rejected_without_a_feedback_type(api):
    for file in (CANONICAL_CSV, JSON_LINES, json.dumps(FLAT_OBJECTS)):
        assert "feedback_type" in assert_problem(
            await post_file(api, file, feedback_type=None), 422
        )


@pytest.mark.parametrize(
    ("row", "options", "score"),
    [
        ("x;1,234;yes", {}, 1.234),
        ("x;1.234;yes", {"decimal": "comma"}, 1234),
        ("x;1.234;yes", {"decimal": "point"}, 1.234),
        ("x;1,234;yes", {"decimal": "point"}, 1234),
        ("x;1\u00a0234,5;yes", {}, 1234.5),
        ("x;\u22120,125;yes", {}, -0.125),
    ],
)
async def test_numbers_are_parsed_with_the_files_decimal_mark(api, row, options, score):
    await import_file(api, f"q;score;is_usable\n{row}", **options)

    assert [example["verdict"]["score"] for example in await list_examples(api)] == [score]


async def test_encoding_and_delimiter_options_override_detection(api):
    file = "q:score:is_usable\nпроверка:1:yes".encode("cp1251")

    await import_file(api, file, encoding="windows-1251", delimiter=":")

    assert [example["input"] for example in await list_examples(api)] == [{"q": "проверка"}]
    assert "is not text in nope" in assert_problem(await post_file(api, file, encoding="nope"), 422)


async def test_generated_ids_and_splits_are_stable_when_rows_are_added_or_reordered(api):
    rows = [f"question {number // 2},1,yes" for number in range(40)]
    await import_file(api, "\n".join(["q,score,is_usable", *rows]))
    before = {
        (example["id"], example["split"], example["input"]["q"])
        for example in await list_examples(api)
    }
    await import_file(api, "\n".join(["q,score,is_usable", "new,2,no", *reversed(rows)]))

    assert before < {
        (example["id"], example["split"], example["input"]["q"])
        for example in await list_examples(api)
    }
    assert (len(before), len({(split, text) for _, split, text in before})) == (40, 20)


@pytest.mark.parametrize(
    ("input", "feedback_type"), [("transcript", "rating"), ("turn", "rating"), ("turn", "")]
)
async def test_exported_build_reimports_as_the_same_version(api, server, input, feedback_type):
    await send_simulated_workspace(api, 400)
    await build_dataset(api, input=input, feedback_type=feedback_type or None)
    original = await api.get_json("/datasets/d")

    for file_format in ("jsonl", "csv"):
        await import_file(
            api,
            await export_dataset(api, format=file_format),
            file_format,
            feedback_type=feedback_type,
        )
        reimported = await api.get_json(f"/datasets/{file_format}")
        assert all(reimported[name] == original[name] for name in ("version", "splits", "input"))
        assert await export_dataset(api, file_format) == await export_dataset(api)
    rows = await server.fetch_rows("SELECT workspace FROM examples WHERE tenant = $1", api.tenant)
    assert all(row["workspace"] for row in rows)


FORMULAS = ["=1+1", " +1", "-x", "@a", "\t=1", "\r=1", "＝1"]
EDGE_CASE_TEXTS = [
    *FORMULAS,
    "",
    " ",
    "'",
    "'=1",
    "''",
    "a\r\nb",
    '"',
    "1",
    "null",
    "[1]",
    "\u2028",
    "\x85",
]


@pytest.mark.parametrize("seed", range(3))
async def test_any_value_round_trips_through_both_exports_with_formulas_escaped(api, seed):
    rng = random.Random(seed)
    values = [
        *EDGE_CASE_TEXTS,
        None,
        1,
        1.0,
        -2.5,
        1e22,
        1e-7,
        2**70,
        True,
        ["=x"],
        {"b": 1, "a": None},
    ]
    names = ["id", "score", "Note", "note", "text"]

    def generate_verdict():
        score, level = rng.choice([-1, 0.1, 1.234, 5000]), rng.choice([None, 1])
        note = rng.choice([None, *EDGE_CASE_TEXTS])
        return Grade(score=score, is_usable=score > 0, level=level, note=note).model_dump()

    records = [
        {
            "id": f"{rng.choice(EDGE_CASE_TEXTS)}{number}",
            "input": {name: rng.choice(values) for name in names},
            "verdict": rng.choice([None, generate_verdict(), generate_verdict()]),
            "reference": rng.choice(values),
            "trace_id": rng.choice([None, "ab" * 16]),
            "metadata": rng.choice([{}, {"workspace_id": [], "thread_id": rng.choice(values)}]),
        }
        for number in range(150)
    ]
    model = create_model("In", **dict.fromkeys(names, (object, ...)))
    expected = Dataset.from_records("d", records, input_type=model, verdict_type=Grade)

    assert (await import_file(api, json.dumps(records)))["version"] == expected.version
    json_export = await export_dataset(api)
    csv_export = await export_dataset(api, format="csv")
    assert [json.loads(line) for line in json_export.decode().splitlines()] == records
    for row in csv.reader(io.StringIO(csv_export.decode("utf-8-sig"), newline="")):
        for cell in set(row) - {"-1.0", "-2.5"}:
            assert not cell.startswith(("\t", "\r")), cell
            assert not cell.lstrip().startswith(("=", "+", "-", "@", "＝")), cell
    await import_file(api, csv_export, "reimported")
    assert await export_dataset(api, "reimported") == json_export


async def test_columns_may_have_the_names_of_pydantic_methods(api):
    names = ["json", "schema", "copy", "self", "model", "model_name", "class", "größe"]

    first = await import_file(api, f"{','.join(names)},score,is_usable\n{'x,' * len(names)}1,no")

    assert [example["input"] for example in await list_examples(api)] == [dict.fromkeys(names, "x")]
    assert await import_file(api, await export_dataset(api, format="csv")) == first


async def test_import_omits_the_examples_of_an_erased_thread(api, server):
    await send_simulated_workspace(api, 400)
    await build_dataset(api)
    file = await export_dataset(api)
    thread_ids = [example["metadata"]["thread_id"] for example in await list_examples(api)]
    erased_thread_id = next(filter(None, thread_ids))
    await server.fetch_rows(
        """WITH updated AS (
               UPDATE workspaces SET has_erasures = true WHERE tenant = $1 RETURNING key)
           INSERT INTO erased_names (workspace, kind, id) SELECT key, 'thread', $2 FROM updated""",
        api.tenant,
        erased_thread_id,
    )

    result = await import_file(api, file, "reimported", feedback_type="rating")

    remaining_thread_ids = [
        example["metadata"]["thread_id"] for example in await list_examples(api, "reimported")
    ]
    assert erased_thread_id not in remaining_thread_ids
    assert result["erased"] == len(thread_ids) - len(remaining_thread_ids) > 0


async def test_equal_examples_with_another_feedback_type_are_a_conflict(api):
    await import_file(api, CANONICAL_CSV)
    definition = {"targets": ["turn"], "schema": Grade.model_json_schema()}
    await api.request_json("PUT", "/feedback-types/grade_copy", definition)

    job = await api.wait_for_job(
        (await post_file(api, CANONICAL_CSV, feedback_type="grade_copy")).json()
    )

    assert "another feedback type" in job["error"]["detail"]


async def test_input_option_sets_and_validates_the_input(api):
    await api.request_json("PUT", "/inputs/custom", {"fields": {"user_question": "request"}})

    await import_file(api, CANONICAL_CSV, input="custom")

    assert (await api.get_json("/datasets/d"))["input"]["fields"] == {"user_question": "request"}
    assert "row 2" in assert_problem(await post_file(api, CANONICAL_CSV, input="turn"), 422)


@pytest.mark.parametrize(
    ("delimiter", "first_row"),
    [
        (",", "Paris,sound"),
        (";", "Paris, France;sound"),
        (",", '"Yes, sound,\nthanks",unsound'),
        (",", "Sound,unsound"),
    ],
)
async def test_data_row_with_a_fields_name_is_not_detected_as_the_header(api, delimiter, first_row):
    schema = {"properties": {"sound": {"enum": ["sound", "unsound"]}}, "required": ["sound"]}
    await api.request_json("PUT", "/feedback-types/sound", {"targets": ["turn"], "schema": schema})
    file = f"answer{delimiter}sound\n{first_row}\nRome{delimiter}unsound\n"

    await import_file(api, file, feedback_type="sound")

    answer = next(csv.reader([first_row], delimiter=delimiter))[0]
    assert [example["input"] for example in await list_examples(api)] == [
        {"answer": answer},
        {"answer": "Rome"},
    ]
    misnamed_file = f"answer{delimiter}label\nParis{delimiter}sound\nRome{delimiter}unsound\n"
    assert "has no header" in assert_problem(
        await post_file(api, misnamed_file, feedback_type="sound"), 422
    )


async def test_invalid_utf_8_with_a_bom_is_not_decoded_as_windows_1252(api):
    file = f"{HEADER}a,café,1,yes\n".encode("utf-8-sig") + b"b,caf\xc3,1,yes"

    assert "is not text in" in assert_problem(await post_file(api, file), 422)
