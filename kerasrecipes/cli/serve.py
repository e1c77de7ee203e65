import click

import kerasrecipes


@click.command("serve", context_settings={"show_default": True})
@click.argument("run", metavar="RUN_OR_EXPORT")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, metavar="N", help="0 selects any free port.")
@click.option("--host", default="127.0.0.1", metavar="ADDRESS", help="0.0.0.0 accepts remote clients.")
@click.option(
    "--max-megabytes", type=click.FloatRange(0, 1000, min_open=True), default=32, metavar="N", help="Per upload."
)
@click.option("--allow-host", multiple=True, metavar="NAME", help="Also accept this Host, as behind a proxy.")
def command(run: str, port: int, host: str, max_megabytes: float, allow_host: tuple[str, ...]) -> None:
    """Serve a run, or its .onnx or .tflite export, over HTTP, with a page to try it on.

    POST /predict with an image as the body, or a form of images, returns the output of `predict --json`.
    """
    kerasrecipes.serve(run, host=host, port=port, max_megabytes=max_megabytes, allow_hosts=allow_host)
