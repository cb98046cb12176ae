from doqjax.cli import run

raise SystemExit(run())
