"""Draw a small detection set, and point MobileNet-SSD's own train and solver files at it.

    make_shapes.py MOBILENET_SSD OUTPUT [--iterations N] [--rate R]
    cd OUTPUT && caffelite train --solver solver.prototxt

MOBILENET_SSD is a copy of github.com/chuanqi305/MobileNet-SSD. Only paths, classes and the schedule are changed.
"""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

SIDE = 300
CLASSES = {"disc": (230, 60, 50), "box": (60, 210, 70), "triangle": (70, 110, 245)}  # and their usual colours
TEST_BATCH = 8  # in MobileNet-SSD's test net


def draw_image(random):
    """A cloudy background with up to three shapes that do not touch, and each one's class and box."""
    clouds = random.uniform(40, 110) + random.uniform(-15, 15, (4, 4, 1)) + random.uniform(-5, 5, (4, 4, 3))
    image = Image.fromarray(clouds.astype(np.uint8)).resize((SIDE, SIDE), Image.BICUBIC)
    pen, objects = ImageDraw.Draw(image), []
    for _ in range(6):
        size = (random.uniform(80, 170) * random.uniform(0.85, 1.15, 2)).astype(int)
        corner = random.integers(0, SIDE - size)
        left, top, right, bottom = box = np.concatenate([corner, corner + size]).tolist()
        if len(objects) == 3 or any(left < b[2] and b[0] < right and top < b[3] and b[1] < bottom for _, b in objects):
            continue
        name = random.choice(list(CLASSES))
        colour = tuple((CLASSES[name] + random.integers(-30, 31, 3)).clip(0, 255).tolist())
        if name == "triangle":
            pen.polygon([(left, bottom), (right, bottom), ((left + right) / 2, top)], colour)
        else:
            (pen.ellipse if name == "disc" else pen.rectangle)(box, colour)
        objects.append((name, box))
    return image, objects


def voc_text(objects):
    box = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
    entries = "".join(f"<object><name>{name}</name>{box.format(*corners)}</object>\n" for name, corners in objects)
    return f"<annotation>\n<size><width>{SIDE}</width><height>{SIDE}</height></size>\n{entries}</annotation>\n"


def write_set(name, count, seed):
    random = np.random.default_rng(seed)
    Path(name).mkdir(exist_ok=True)
    for number in range(count):
        image, objects = draw_image(random)
        image.save(f"{name}/{number}.jpg", quality=92)
        Path(f"{name}/{number}.xml").write_text(voc_text(objects))
    Path(f"{name}.txt").write_text("".join(f"{name}/{number}.jpg {name}/{number}.xml\n" for number in range(count)))
    flags = ["--label_map_file=labelmap.prototxt", "--encoded", "--force", "./", f"{name}.txt", f"{name}_lmdb"]
    subprocess.run([sys.executable, "-m", "caffelite", "convert_annoset", *flags], check=True)


def write_nets(source):
    """What the repository's gen_model.sh does. Its templates read trainval_lmdb and test_lmdb."""
    names = enumerate(["background", *CLASSES])
    Path("labelmap.prototxt").write_text("".join(f'item {{ name: "{name}" label: {n} }}\n' for n, name in names))
    for kind in ("train", "test", "deploy"):
        text = (source / f"template/MobileNetSSD_{kind}_template.prototxt").read_text()
        text = re.sub(r"cls(\d)x", lambda match: str(int(match[1]) * (len(CLASSES) + 1)), text)
        Path(f"MobileNetSSD_{kind}.prototxt").write_text(text)


def write_solver(source, iterations, rate, test_images):
    schedule = {
        "base_lr": [rate],
        "max_iter": [iterations],
        "warmup_iter": [iterations // 10],
        "stepvalue": [round(iterations * share) for share in (0.5, 0.65, 0.75, 0.85, 0.9)],
        "test_iter": [test_images // TEST_BATCH],
        "test_interval": [iterations // 10],
        "snapshot": [iterations // 10],
    }
    lines = (source / "solver_train.prototxt").read_text().replace("example/", "").splitlines()
    lines = [line for line in lines if line and line.partition(":")[0] not in schedule]
    lines += [f"{field}: {value}" for field, values in schedule.items() for value in values]
    Path("solver.prototxt").write_text("\n".join(lines) + "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path, metavar="MOBILENET_SSD")
    parser.add_argument("output", type=Path, metavar="OUTPUT")
    parser.add_argument("--iterations", type=int, default=500)
    parser.add_argument("--rate", type=float, default=0.006)
    args = parser.parse_args()
    source = args.source.resolve()
    args.output.mkdir(parents=True, exist_ok=True)
    os.chdir(args.output)
    write_nets(source)
    write_solver(source, args.iterations, args.rate, test_images=200)
    write_set("trainval", 2000, seed=0)
    write_set("test", 200, seed=1)


if __name__ == "__main__":
    main()
