"""Single flags and arguments that several commands take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from trtcache.cli.output import AsJson as AsJson

ModelArgument = Annotated[
    str, Argument(metavar="MODEL", help="An .onnx file, or hf://owner/repo/file for one on the Hugging Face Hub.")
]
Key = Annotated[str, Argument(help="An engine's key, or at least its first four digits, as `ls` shows them.")]
OptionsFile = Annotated[Path | None, Option(help="A JSON file of build options. Flags override it.")]
CalibrationData = Annotated[
    Path | None, Option(help="Sample inputs: a .npy or .npz file, or a zip or folder of such files or of images.")
]

CacheDir = Annotated[Path | None, Option(help="The cache directory. Default: trtcache in the user's cache folder.")]
IndexDir = Annotated[
    Path | None, Option(help="A local folder for the cache's index, if the cache is on a network filesystem.")
]
MaxSize = Annotated[
    str | None, Option(help="Size limit of the cache. Default: 200GB, but commands keep to the last server's limit.")
]
Bucket = Annotated[
    str | None, Option(help="The shared S3 bucket, as s3://NAME/PREFIX. Credentials come from the AWS_* variables.")
]
Backend = Annotated[
    str | None, Option(help="The TensorRT to build with: tensorrt or tensorrt-rtx. Default: tensorrt if installed.")
]
GpuNumbers = Annotated[str | None, Option(help="Numbers of the GPUs to build on, such as 0,1. Default: all.")]
BuildTimeout = Annotated[float | None, Option(help="Seconds that one build may take. Default: 14400.")]
BuildMemory = Annotated[
    str | None, Option(help="Memory that one build may use, such as 16GB. Default: 80% of the machine's.")
]
PluginDir = Annotated[Path | None, Option(help="The folder of the plugins that a build may use.")]
TokensFile = Annotated[Path | None, Option(help="The file of access tokens, which `trtcache token create` writes.")]
SigningKey = Annotated[
    Path | None,
    Option(help="The private key that signs new engines and revisions, from `trtcache signing-key create`."),
]
DrainTimeout = Annotated[float | None, Option(help="Seconds that running work gets after SIGTERM. Default: 25.")]
WorkerTimeout = Annotated[
    float | None, Option(help="Seconds without a heartbeat after which a farm worker counts as lost. Default: 30.")
]
Recipe = Annotated[
    str | None,
    Option(help="How images become the input, as JSON. Default: the --preprocess that the engines were built with."),
]
