"""The optional parts of an install, as pyproject.toml declares them."""

from importlib.util import find_spec

from dynamo_mm.errors import StartupError

# The modules that each brings.
EXTRAS = {
    "convert": ("matplotlib", "scipy"),
    "plots": ("matplotlib",),
    "speech": ("onnxruntime", "piper"),
    "tracing": ("opentelemetry.exporter.otlp.proto.grpc", "opentelemetry.exporter.otlp.proto.http"),
}


def require_extra(extra: str, purpose: str) -> None:
    try:
        if all(map(find_spec, EXTRAS[extra])):
            return
    except ModuleNotFoundError:  # of a parent package
        pass
    raise StartupError(
        f"{purpose} needs the extra `{extra}`: install again as dynamo-mm[{extra}], or in a clone "
        f"run `make install EXTRAS={extra}` or `pip install '.[{extra}]'`"
    )
