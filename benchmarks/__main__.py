import argparse
import importlib
import platform

SUITES = [
    "encoding",
    "designing",
    "quality",
    "clustering",
    "ott_kmeans",
    "beams",
    "large",
    "ablation",
    "waiting",
    "learning",
    "links",
    "battery",
    "folds",
    "codes",
    "senders",
    "scale",
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks", description="Prints Markdown tables.")
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"from {SUITES} (default: all), or accelerator")
    for name in parser.parse_args().suites or SUITES:
        print(f"\n## {name} ({platform.machine()}, Python {platform.python_version()})", flush=True)
        importlib.import_module(f"benchmarks.{name}").main()
