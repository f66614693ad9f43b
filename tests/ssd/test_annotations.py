"""convert_annoset on files as people save them, on a whole COCO file, and on faulty ones."""

import json
import shutil
from pathlib import Path

import pytest
from ssd.scenarios import FILES

from caffelite.cli import main
from caffelite.data.database import open_database
from caffelite.proto.caffe_pb2 import AnnotatedDatum

VOC = "--label_map_file=voc.prototxt ./ xml.list"


@pytest.fixture(autouse=True)
def files(in_empty_folder):
    shutil.copytree(FILES, ".", dirs_exist_ok=True)


def convert(flags):
    assert main(["convert_annoset", "--force", *flags.split(), "db"]) == 0
    return [record for _, record in open_database("db").records()]


def edit(name, old, new):
    assert old in Path(name).read_text()
    Path(name).write_text(Path(name).read_text().replace(old, new))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_spaces_quotes_and_encodings_change_nothing(encoding):
    clean = convert(VOC)
    for old, new in {"0.png": "my cat.png", "0.xml": "my cat.xml", "1.png": "a b.png"}.items():
        Path(old).rename(new)
    edit("xml.list", "0.png 0.xml\n1.png ", 'my cat.png  my cat.xml \n\n"a b.png"\t')
    edit("1.xml", "<annotation>", '\n<?xml version="1.0" encoding="GBK"?>\n<annotation>')
    edit("1.xml", "bird</name>", " bird </name><part><name>beak</name></part>")
    edit("1.xml", "<xmin>2<", "<xmin>2.0<")
    for name in ("xml.list", "1.xml", "voc.prototxt"):
        Path(name).write_text(Path(name).read_text(), encoding, newline="\r\n")
    assert convert(VOC) == clean


@pytest.mark.parametrize("names", ["coco.prototxt", "voc.prototxt"])
def test_a_whole_coco_file_gives_the_records_of_its_parts(names):
    parts = [json.loads(Path(f"{number}.json").read_text()) for number in range(4)]
    whole = {
        "images": [dict(part["image"], id=70 + n, file_name=f"{n}.png") for n, part in enumerate(parts)],
        "annotations": [dict(each, image_id=70 + n) for n, part in enumerate(parts) for each in part["annotation"]],
        "categories": [{"id": 16, "name": "bird"}, {"id": 17, "name": "cat"}, {"id": 18, "name": "dog"}],
    }
    Path("whole.json").write_text(json.dumps(whole))
    expected = convert("--label_type=json --label_map_file=coco.prototxt ./ json.list")
    assert convert(f"--label_map_file={names} --name_size_file=listed.txt ./ whole.json") == expected
    assert Path("listed.txt").read_text() == "70 23 31\n71 37 26\n72 20 20\n73 15 41\n"


@pytest.mark.parametrize("spelled", [int, float, str])
def test_coco_classes_that_are_digits_are_not_taken_for_ids(spelled):
    box = {"image_id": spelled(5), "category_id": spelled(1), "bbox": [1, 1, 4, 4], "iscrowd": None}
    categories = [{"id": 1, "name": "0"}, {"id": 2, "name": "1"}]
    whole = {"images": [{"id": 5, "file_name": "0.png"}], "annotations": [box], "categories": categories}
    Path("whole.json").write_text(json.dumps(whole))
    Path("digits").write_text('item { name: "0" label: 10 } item { name: "1" label: 1 }')
    (group,) = AnnotatedDatum.FromString(*convert("--label_map_file=digits ./ whole.json")).annotation_group
    assert group.group_label == 10 and not group.annotation[0].bbox.difficult


def test_a_class_without_a_label_is_not_made_background(capsys):
    edit("voc.prototxt", "label: 2", "")
    assert main(["convert_annoset", *VOC.split(), "db"]) == 1
    assert 'voc.prototxt: the item "dog" has no label' in capsys.readouterr().err


def test_names_are_listed_in_the_shuffled_order():
    convert("--shuffle --name_size_file=listed.txt " + VOC)
    names = [key.decode()[9] for key, _ in open_database("db").records()]
    assert [line.split()[0] for line in Path("listed.txt").read_text().splitlines()] == names


def test_doubtful_annotations_are_kept_with_a_warning(capfd):
    Path("2.xml").unlink()
    edit("0.xml", "<xmax>30", "<xmax>90")
    edit("1.xml", "<width>26", "<width>52")
    assert len(convert(VOC)) == 4
    log = capfd.readouterr().err
    assert "1 annotation files do not exist" in log and "outside the image" in log and "says 37 x 52" in log


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("1.xml", "bird", "Bird", '1.xml: the class "Bird" is not in voc.prototxt. Did you mean "bird"?'),
        ("1.xml", "</object>", "", "1.xml: this is not XML"),
        ("1.xml", "<xmin>2", "<xmin>nan", "1.xml: a bndbox's xmin, ymin, xmax and ymax must be 4 numbers"),
        ("xml.list", "3.png", "4.png", "1 of 4 images do not exist"),
        ("xml.list", " 2.xml", "", "xml.list:3: a line must be"),
        ("xml.list", "2.png", "2.xml", "xml.list:3: ./2.xml: this is not an image"),
        ("voc.prototxt", 'name: "dog" label', 'name: "cat" label', 'the name "cat" is there 2 times'),
        ("json.list", "1.json", "1.xml", "1.xml: this is not JSON"),
        ("1.json", "bbox", "box", "1.json: the file must hold"),
        ("txt.list", "1.txt", "1.xml", "1.xml:1: a line must be: label"),
    ],
)
def test_faults_are_named_and_leave_no_database(name, old, new, message, capfd):
    edit(name, old, new)
    kind = next((kind for kind in ("json", "txt") if kind in name), "xml")
    names = "coco" if kind == "json" else "voc"
    flags = [f"--label_type={kind}", f"--label_map_file={names}.prototxt", "--check_label", "./", f"{kind}.list", "db"]
    assert main(["convert_annoset", *flags]) == 1
    assert message in capfd.readouterr().err and not Path("db").exists()
