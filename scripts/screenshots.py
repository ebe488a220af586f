"""Screenshots of every view, at desktop and phone width.

python -m scripts.screenshots STORE FOLDER    of any mined store, to look at
python -m scripts.screenshots --docs          the pictures in docs/images, from the demo's data
"""

import argparse
import io
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

import smallobjdb
from scripts.browser import launch_chromium, load_page, resize_viewport, run_server
from smallobjdb.mining.priors import PriorInput
from smallobjdb.shards.shard_set import ShardSet

DOCS = Path(__file__).parents[1] / "docs/images"
SCREENS = {"desktop": (1360, 900), "phone": (390, 1100)}


def list_view_routes(store: Path) -> dict[str, str]:
    with smallobjdb.open(store) as archive:
        first = next(iter(archive.events(limit=1) or archive.objects(limit=1)))
        repeats = archive.repeats(limit=1)
    region = f"box={','.join(map(str, first.box or ()))}"
    footage = {"repeats": "repeats", "repeat": f"repeats/{repeats[0].repeat}"} if repeats else {}
    return footage | {
        "objects": "objects",
        "object": f"objects/{first.id}",
        "start": "search",
        "search": f"search?picture={first.picture}&{region}",
        "events": "events",
        "picture": f"pictures/{first.picture}",
        "prior": f"pictures/{first.picture}?layer=prior",
        "review": "review",
        "store": "store",
    }


def capture_all_views(store: Path, directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    report = smallobjdb.report(store, directory / "report.html")
    answer = smallobjdb.report(
        store, directory / "answer.html", objects=[int(list_view_routes(store)["object"].split("/")[1])]
    )
    with run_server(store) as server, launch_chromium() as browser:
        pages = {name: f"{server.url}#/{view}" for name, view in list_view_routes(store).items()}
        pages |= {"report": report.as_uri(), "answer": answer.as_uri()}
        for screen, size in SCREENS.items():
            resize_viewport(browser, *size)
            for name, url in pages.items():
                load_page(browser, url)
                browser.save_screenshot(directory / f"{screen}-{name}.png")


def draw_mining_steps(store: Path) -> Image.Image:
    """Side by side: a picture's features, its prior, and an object's box in it."""
    with smallobjdb.open(store) as archive, ShardSet(store).read() as view:
        first = archive.objects()[0].instances[0]
        picture_state, marked = PriorInput(view, first.picture), Image.fromarray(archive.crop(first.picture))
        for centre, scale in zip(picture_state.places.tolist(), picture_state.scales.tolist(), strict=True):
            if scale > 2:
                ImageDraw.Draw(marked).circle(centre, 1.5 * scale, outline="yellow")
        panels = (
            np.asarray(marked),
            archive.heat_map(first.picture),
            archive.outline(picture=first.picture, box=first.box),
        )
    return Image.fromarray(
        np.hstack([np.pad(panel, ((0, 0), (4, 4), (0, 0)), constant_values=255) for panel in panels])
    )


def capture_doc_images() -> None:
    DOCS.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as directory:
        demo = smallobjdb.demo(directory)
        draw_mining_steps(demo.store).save(DOCS / "steps.jpg", quality=80, optimize=True)
        with run_server(demo.store) as server, launch_chromium() as browser:
            pages = {name: f"{server.url}#/{view}" for name, view in list_view_routes(demo.store).items()}
            shots = {
                "demo": (demo.report.as_uri(), 752),
                "object": (pages["object"], 860),
                "search": (pages["search"], 760),
            }
            for name, (url, height) in shots.items():
                resize_viewport(browser, 1240, height, 1.25)
                load_page(browser, url)
                picture = Image.open(io.BytesIO(browser.get_screenshot_as_png())).convert("RGB")
                picture.save(DOCS / f"{name}.jpg", quality=80, optimize=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("store", type=Path, nargs="?")
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--docs", action="store_true")
    args = parser.parse_args()
    if args.docs:
        capture_doc_images()
    elif args.folder:
        capture_all_views(args.store, args.folder)
    else:
        parser.error("give a store and a folder, or --docs")


if __name__ == "__main__":
    main()
