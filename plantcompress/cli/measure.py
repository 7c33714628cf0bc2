"""`plantcompress measure`."""

from pathlib import Path

import click

from plantcompress.cli import options, output
from plantcompress.cli.foreign_options import add_foreign_options
from plantcompress.errors import InputError
from plantcompress.recipe.config import RgbValues
from plantcompress.targets import TARGETS

RUNTIMES = [*dict.fromkeys(target.runtime for target in TARGETS.values()), "cortex-m4", "openvino"]


@click.command("measure")
@click.argument("source", metavar="MODEL|RUN|ARCH")
@click.option("--data", metavar="PATH", help="Also evaluate accuracy on this dataset's test split.")
@click.option(
    "--threads",
    type=click.IntRange(1, 1024),
    default=1,
    metavar="N",
    help="Inference threads per image. Default: 1.",
)
@click.option(
    "--runtime",
    type=click.Choice(RUNTIMES),
    default="onnxruntime",
    help="The inference runtime. Default: onnxruntime, or litert for a .tflite file.",
)
@click.option(
    "--device-name", metavar="TEXT", help="This machine's name in reports. Default: its board or CPU."
)
@click.option(
    "--image-size",
    type=click.IntRange(16, 1024),
    metavar="PIXELS",
    help="Input height and width in pixels of ARCH, or of an .onnx file that does not fix it.",
)
@add_foreign_options
@options.json_option
@options.verbose_option
def measure_command(
    source: str,
    data: str | None,
    threads: int,
    runtime: str,
    device_name: str | None,
    image_size: int | None,
    classes: str | None,
    mean: RgbValues | None,
    std: RgbValues | None,
    output_directory: Path | None,
    as_json: bool,
) -> None:
    """Measure a model, a run's models or an architecture on this machine."""
    from plantcompress.export.foreign_onnx import read_foreign_model
    from plantcompress.pipeline.foreign_measurement import ForeignOptions, measure_foreign_model
    from plantcompress.pipeline.measurement import FIRMWARE_RUNTIME, measure_models

    foreign_model = read_foreign_model(Path(source))
    if foreign_model is not None and runtime == "onnxruntime":
        foreign_options = ForeignOptions(classes=classes, mean=mean, std=std, image_size=image_size)
        report = measure_foreign_model(
            foreign_model,
            foreign_options,
            data=data,
            threads=threads,
            device_name=device_name,
            output_directory=output_directory,
        )
    elif classes or mean or std or output_directory:
        raise InputError(
            "--classes, --mean, --std and --out apply only to another tool's .onnx in onnxruntime."
        )
    else:
        report = measure_models(
            source,
            data=data,
            threads=threads,
            image_size=image_size,
            runtime=runtime,
            device_name=device_name,
        )
    if runtime == FIRMWARE_RUNTIME and not as_json:
        output.print_firmware_report(report)
    else:
        output.print_report(report, as_json)
