"""`jaxinfer convert`."""

import argparse
from pathlib import Path

from jaxinfer_convert.errors import CheckpointError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="SOURCE",
        help="a hub id, a Hugging Face folder, a GGUF file or REPO:QUANT",
    )
    parser.add_argument("out", metavar="OUT", help="the checkpoint folder to create")
    parser.add_argument("--revision", help="a branch, tag or commit of the hub model")
    parser.add_argument("--download-dir", type=Path, help="where downloads are kept")
    parser.add_argument(
        "--dtype",
        choices=["auto", "bfloat16", "float32"],
        default="auto",
        help="the type of the stored weights; auto keeps each tensor's own",
    )
    parser.add_argument(
        "--quantization",
        "-q",
        choices=["int8", "fp8", "int4"],
        help="store the large matrices in 8 bits or 4",
    )


def run(args: argparse.Namespace) -> int:
    import jax

    from jaxinfer_convert.locate import convert_model

    if "://" in args.out:
        raise CheckpointError(f"{args.out} is no local folder. Convert into one, then copy it.")
    jax.config.update("jax_platforms", "cpu")  # leave the accelerators to whoever is serving
    convert_model(
        args.source,
        Path(args.out).expanduser(),
        args.revision,
        args.download_dir,
        args.dtype,
        args.quantization,
    )
    print(f"Wrote {args.out}. Serve it with: jaxinfer serve {args.out}")
    return 0
