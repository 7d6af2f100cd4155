"""`jaxinfer convert`."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a hub id or a Hugging Face folder")
    parser.add_argument("out", metavar="OUT", type=Path, help="the checkpoint folder to create")
    parser.add_argument("--revision", help="a branch, tag or commit of the hub model")
    parser.add_argument("--download-dir", type=Path, help="where downloads are kept")
    parser.add_argument(
        "--dtype",
        choices=["auto", "bfloat16", "float32"],
        default="auto",
        help="the type of the stored weights; auto keeps the source's",
    )


def run(args: argparse.Namespace) -> int:
    import jax

    from jaxinfer_convert.locate import convert_model

    jax.config.update("jax_platforms", "cpu")  # leave the accelerators to whoever is serving
    convert_model(args.source, args.out, args.revision, args.download_dir, args.dtype)
    print(f"Wrote {args.out}. Serve it with: jaxinfer serve {args.out}")
    return 0
