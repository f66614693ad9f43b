"""The layers that resize images."""

from forks.harness import Cases, layer, opencv

CASES = Cases()
X = {"a": (2, 6, 7, 5)}

for settings in ("zoom_factor: 3", "shrink_factor: 2 pad_beg: -1", "height: 4 width: 11 pad_end: -2"):
    CASES.add("pspnet-Interp", X, layer("Interp", "a", "y", f"interp_param {{ {settings} }}"), "a")
CASES.add("pspnet-Interp", X, layer("Interp", "a", "y", "interp_param { zoom_factor: 2 shrink_factor: 3 }"), "a")
BOTH = "interp_param { zoom_factor: 2 shrink_factor: 3 height: 1 width: 6 }"
CASES.add("pspnet-Interp", X, layer("Interp", "a", "y", BOTH), "a")
SIZED = {**X, "b": (1, 1, 9, 12)}
CASES.add("soeaver-Interp", SIZED, layer("Interp", "a b", "y", "interp_param { use_blob_size: true }"), "a")

for settings in ("", "scale: 4"):
    CASES.add("yolo-Upsample", X, layer("Upsample", "a", "y", f"upsample_param {{ {settings} }}"), "a")

for kind in ("LINEAR", "CUBIC"):
    for size in (
        "height: 28 width: 20",
        "height: 3 width: 2",
        "height: 3 width: 2 antialias: false",
        "height: 2 width: 9",
    ):
        CASES.add("flownet-Resample", X, layer("Resample", "a", "y", f"resample_param {{ type: {kind} {size} }}"))
for size in ("height: 14 width: 10", "height: 4 width: 3"):
    CASES.add("flownet-Resample", X, layer("Resample", "a", "y", f"resample_param {{ type: NEAREST {size} }}"))
CASES.add("flownet-Resample", SIZED, layer("Resample", "a b", "y"))
CASES.add(
    "opencv-Resample", X, layer("Resample", "a", "y", "resample_param { type: NEAREST factor: 3 }"), oracle=opencv
)
for settings in ("type: LINEAR height: 16 width: 3", "type: NEAREST height: 16 width: 3"):
    text = layer("Resample", "a", "y", f"resample_param {{ {settings} }}")
    CASES.add("opencv-Resample", X, text, oracle=opencv, fork="opencv")
