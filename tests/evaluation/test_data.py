import gzip
import json

import numpy as np
import pytest
import scipy.io
from pydantic import TypeAdapter

from dbs_hf.evaluation.data import DataError, Source
from dbs_hf.evaluation.data.references import read_references
from tests.tiny_checkpoints import save_image


def read_references_by_id(path):
    return {example.id: example.references for example in read_references(path)[0]}


def load_examples(root, **settings):
    return TypeAdapter(Source).validate_python(settings).load(root)


def write_files(root, **files):
    for name, content in files.items():
        text = content if isinstance(content, str) else json.dumps(content)
        (root / name.replace("_", ".")).write_bytes(text.encode())


def summarize_examples(examples):
    return [(example.id, example.label, example.references) for example in examples]


def test_parallel_text_splits_on_line_ends_only(tmp_path):
    write_files(tmp_path, a_en="\ufeffone\u2028more\r\n\r\ntwo\r\n\r\n", a_fr="un\n\ndeux", b_fr="1\n\n2\n")
    examples = load_examples(tmp_path, format="parallel", source="a.en", references=["a.fr", "b.fr"])
    assert summarize_examples(examples) == [("1", "one\u2028more", ("un", "1")), ("3", "two", ("deux", "2"))]


@pytest.mark.parametrize(
    ("target", "message"), [("un\n", r"a\.en has 2 and .*a\.fr has 1"), ("\ndeux\n", "no reference for the ids: 1")]
)
def test_misaligned_parallel_text_is_rejected(tmp_path, target, message):
    write_files(tmp_path, a_en="one\ntwo\n", a_fr=target)
    with pytest.raises(DataError, match=message):
        load_examples(tmp_path, format="parallel", source="a.en", references="a.fr")


def test_sgml_segments_are_unescaped_and_joined(tmp_path):
    write_files(
        tmp_path,
        a_sgm='<doc>\n<seg id="1"> R&not &amp; 1 < 2 </seg>\n</doc><doc><SEG id="1">two\nlines</SEG></doc>',
        b_sgm='<seg id="1">un</seg><seg id="1">deux</seg>',
    )
    examples = load_examples(tmp_path, format="parallel", source="a.sgm", references="b.sgm")
    assert summarize_examples(examples) == [("1", "R&not & 1 < 2", ("un",)), ("2", "two lines", ("deux",))]


@pytest.fixture
def coco(tmp_path):
    images = [{"id": number, "file_name": f"{number}.png"} for number in (10, 9, 2)]
    captions = [{"image_id": number, "caption": f"{word} {number} "} for word in "ab" for number in (10, 9, 2)]
    write_files(tmp_path, c_json={"images": images, "annotations": captions})
    for number in (10, 9):
        save_image(tmp_path / f"{number}.png", number)
    return {"format": "coco", "path": "c.json", "images": "."}


def test_missing_image_raises_unless_skipped(tmp_path, coco):
    with pytest.raises(DataError, match=r"missing images: .*2\.png"):
        load_examples(tmp_path, **coco)
    examples = load_examples(tmp_path, **coco, skip_missing_images=True, order="id")
    assert summarize_examples(examples) == [("9", "9.png", ("a 9", "b 9")), ("10", "10.png", ("a 10", "b 10"))]


def test_truncated_image_error_names_the_file(tmp_path, coco):
    (tmp_path / "2.png").write_bytes((tmp_path / "9.png").read_bytes()[:60])
    with pytest.raises(DataError, match=r"do not open: 2\.png"):
        load_examples(tmp_path, **coco)


def test_references_need_no_images(tmp_path, coco):
    assert read_references_by_id(tmp_path / "c.json")["2"] == ("a 2", "b 2")


def test_karpathy_source_selects_split(tmp_path):
    rows = [
        {"cocoid": number, "split": split, "filepath": ".", "filename": "1.png", "sentences": [{"raw": split}]}
        for number, split in enumerate(["val", "test"])
    ]
    write_files(tmp_path, k_json={"images": rows})
    save_image(tmp_path / "1.png")
    settings = {"format": "karpathy", "path": "k.json", "images": "."}
    assert summarize_examples(load_examples(tmp_path, **settings, split="test")) == [("1", "1.png", ("test",))]
    with pytest.raises(DataError, match="no split 'dev'; it has test, val"):
        load_examples(tmp_path, **settings, split="dev")


@pytest.mark.parametrize(
    ("variable", "fields", "url_prefix"),
    [("refs", ("image", "sent"), ""), ("train_sent_final", ("name", "sentences"), "http://example.org/cat/")],
)
def test_both_pascal50s_layouts_are_read(tmp_path, variable, fields, url_prefix):
    rows = [(f"{url_prefix}{number}.jpg", np.array(["a cat", f"cat {number}"], dtype=object)) for number in range(2)]
    scipy.io.savemat(tmp_path / "p.mat", {variable: np.array(rows, dtype=[(field, object) for field in fields])})
    assert read_references_by_id(tmp_path / "p.mat") == {"0.jpg": ("a cat", "cat 0"), "1.jpg": ("a cat", "cat 1")}


def test_vqg_questions_are_split(tmp_path):
    write_files(
        tmp_path, v_csv='image_id,image_url,questions,ratings\n7,http://example.org/./x.png,"Who, me?---Why?",1---2\n'
    )
    save_image(tmp_path / "x.png")
    assert summarize_examples(load_examples(tmp_path, format="vqg", path="v.csv", images=".")) == [
        ("7", "x.png", ("Who, me?", "Why?"))
    ]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", 'id,source,references\n5,"Hi, you",Salut\n5,"Hi, you",Coucou\n'),
        ("t.csv", "\ufeffMy data;;\r\n\r\nID; Source ;References\r\n5;Hi, you;Salut|Coucou\r\n;;\r\n"),
        ("t.tsv", "references\tid\tsource\nSalut | Coucou\t5\tHi, you"),
        ("t.json", '[{"id": 5, "source": "Hi, you", "references": ["Salut", "Coucou"]}]'),
        ("t.csv", '"id";"source";"references"\n"5";"Hi, you";"Salut|\nCoucou"'),
        ("t.jsonl", '\n{"id": 5, "source": "Hi, you", "references": ["Salut", "Coucou"]}\n'),
    ],
)
def test_table_formats_give_the_same_examples(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    examples = load_examples(
        tmp_path, format="table", path=name, columns={"id": "id", "text": "source", "separator": "|"}
    )
    assert summarize_examples(examples) == [("5", "Hi, you", ("Salut", "Coucou"))]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,src,references\n1,a,b\n", "no header row with the columns id, source, references"),
        ("id,source,references\n1,Hi, you,Salut\n", "line 2 has 4 cells"),
        ("id,source,references\n1,a,b\n1,c,d\n", "id 1 already belongs to another input"),
        ('Title\nid,source,references\n1,a,"b\n2,c,d\n', "line 3: .* quotation mark"),
        ('id,source,references\n1,"Go," he said.,Va\n', "line 2: .* quotation mark"),
        ("id,source,references,References\n1,a,b,c\n", "more than one column references"),
        ("id,source,references\n1,a,b\n,a,c\n", "row 2 has no id"),
    ],
)
def test_ambiguous_tables_are_rejected(tmp_path, content, message):
    write_files(tmp_path, t_csv=content)
    with pytest.raises(DataError, match=message):
        load_examples(tmp_path, format="table", path="t.csv", columns={"id": "id", "text": "source"})


@pytest.mark.parametrize(
    ("row", "column"), [({"source": {"en": "a"}}, "source"), ({"references": [{"raw": "b"}]}, "references")]
)
def test_nested_field_is_rejected_as_text(tmp_path, row, column):
    write_files(tmp_path, t_jsonl={"source": "a", "references": "b"} | row)
    with pytest.raises(DataError, match=f"column '{column}' must contain text"):
        load_examples(tmp_path, format="table", path="t.jsonl", columns={"text": "source"})


def test_vqg_header_names_are_normalized(tmp_path):
    write_files(tmp_path, v_csv="Image Id;Image URL;Questions\n7;x.png;Who?---Why?\n")
    assert read_references_by_id(tmp_path / "v.csv") == {"7": ("Who?", "Why?")}


def test_hub_source_reads_nested_fields_and_images(tmp_path, offline_datasets):
    datasets = offline_datasets
    image_bytes = save_image(tmp_path / "x.png").read_bytes()
    rows = {"translation": [{"en": "one", "fr": "un"}], "photo": [{"bytes": image_bytes, "path": None}]}
    datasets.Dataset.from_dict(rows).cast_column("photo", datasets.Image()).to_parquet(tmp_path / "set/test.parquet")
    columns = {"text": "translation.en", "image": "photo", "references": "translation.fr"}
    [example] = load_examples(tmp_path, format="hub", name=str(tmp_path / "set"), split="test", columns=columns)
    assert (example.text, example.references, example.open_image().size) == ("one", ("un",), (24, 20))


def test_a_larger_random_sample_extends_a_smaller_one(tmp_path):
    settings = {"format": "inline", "rows": [[f"s{n}", "r"] for n in range(30)], "order": "random"}
    all_examples = load_examples(tmp_path, **settings)
    assert load_examples(tmp_path, **settings, limit=5) + load_examples(tmp_path, **settings, skip=5) == all_examples
    assert [example.id for example in all_examples] != [str(n + 1) for n in range(30)]


def test_wmt_xml_source_has_all_references(tmp_path):
    doc = '<doc><src><p><seg id="1">R&amp;D</seg></p></src>{}</doc>\n'
    references = '<ref><p><seg id="1">un</seg></p></ref><ref><p><seg id="1">1</seg></p></ref>'
    (tmp_path / "a.xml.gz").write_bytes(
        gzip.compress(f"<dataset>\n{doc.format(references)}{doc.format('')}</dataset>".encode())
    )
    examples = load_examples(tmp_path, format="parallel", source="a.xml.gz", references="a.xml.gz")
    assert summarize_examples(examples) == [("1", "R&D", ("un", "1"))]


def test_headerless_tsv_keeps_literal_quotes(tmp_path):
    write_files(tmp_path, t_tsv='1.0\t"It is late.\tIl est tard.\n2.0\tGo home."\t"Rentre", dit-il.\n')
    settings = {"format": "table", "path": "t.tsv", "columns": {"id": 1, "text": 2, "references": 3}}
    with pytest.raises(DataError, match="set header: false"):
        load_examples(tmp_path, **settings)
    expected = [("1", '"It is late.', ("Il est tard.",)), ("2", 'Go home."', ('"Rentre", dit-il.',))]
    assert summarize_examples(load_examples(tmp_path, **settings, header=False)) == expected


def test_hub_loading_script_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    (tmp_path / "old").mkdir()
    (tmp_path / "old/old.py").write_text("raise SystemExit")
    with pytest.raises(DataError, match="has a loading script"):
        load_examples(tmp_path, format="hub", name=str(tmp_path / "old"), split="test", columns={"text": "a"})


def test_parallel_sgml_is_paired_by_document_id(tmp_path):
    document = '<doc docid="{}"><seg id="1">{}</seg></doc>'.format
    write_files(
        tmp_path, a_sgm=document("x", "one") + document("y", "two"), b_sgm=document("y", "deux") + document("x", "un")
    )
    examples = load_examples(tmp_path, format="parallel", source="a.sgm", references="b.sgm")
    assert summarize_examples(examples) == [("1", "one", ("un",)), ("2", "two", ("deux",))]


def test_table_list_cell_has_several_references(tmp_path):
    write_files(tmp_path, t_csv="id;source;references\n1;a;['b', 'c']\n1,000;d;[Music]\n")
    examples = load_examples(tmp_path, format="table", path="t.csv", columns={"id": "id", "text": "source"})
    assert summarize_examples(examples) == [("1", "a", ("b", "c")), ("1,000", "d", ("[Music]",))]


def test_source_has_an_encoding(tmp_path):
    (tmp_path / "t.csv").write_bytes("source,references\ncafé,thé\n".encode("cp1252"))
    settings = {"format": "table", "path": "t.csv", "columns": {"text": "source"}}
    with pytest.raises(DataError, match="line 2 is not UTF-8"):
        load_examples(tmp_path, **settings)
    assert summarize_examples(load_examples(tmp_path, **settings, encoding="cp1252")) == [("1", "café", ("thé",))]


@pytest.fixture
def offline_datasets(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    return datasets


def test_unused_hub_column_is_not_decoded(tmp_path, offline_datasets):
    rows = offline_datasets.Dataset.from_dict(
        {"a": ["one"], "references": ["un"], "audio": [{"bytes": b"x", "path": "x"}]}
    )
    rows.cast_column("audio", offline_datasets.Audio()).to_parquet(tmp_path / "set/test.parquet")
    examples = load_examples(tmp_path, format="hub", name=str(tmp_path / "set"), split="test", columns={"text": "a"})
    assert summarize_examples(examples) == [("1", "one", ("un",))]


def test_offline_hub_source_reads_the_pinned_revision(tmp_path, offline_datasets):
    from datasets.packaged_modules.json.json import Json

    for commit in ("a" * 40, "b" * 40):
        write_files(tmp_path, t_jsonl={"text": commit, "references": "x"})
        builder = Json(dataset_name="set", hash=commit, data_files={"test": str(tmp_path / "t.jsonl")})
        builder.download_and_prepare(str(tmp_path / "cache/example___set/default/0.0.0" / commit))
    (tmp_path / "hub/datasets--example--set/refs").mkdir(parents=True)
    (tmp_path / "hub/datasets--example--set/refs/v1").write_text("a" * 40)
    settings = {"format": "hub", "name": "example/set", "split": "test", "columns": {"text": "text"}}
    for revision, expected in [("a" * 40, "a" * 40), ("b" * 40, "b" * 40), ("v1", "a" * 40)]:
        assert load_examples(tmp_path, **settings, revision=revision)[0].text == expected
    with pytest.raises(DataError, match="the revision v2 is not cached"):
        load_examples(tmp_path, **settings, revision="v2")
