"""Two converters behind /v1/convert: `peer_converter.py pymupdf4llm|docling PORT`."""

import os
import sys
import tempfile

# Otherwise ONNX Runtime reports its use to Microsoft.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import uvicorn
from fastapi import FastAPI, UploadFile


def with_pymupdf4llm():
    import pymupdf4llm

    def convert(path):
        pages = pymupdf4llm.to_markdown(path, page_chunks=True, header=False, footer=False)
        return len(pages), "\n\n".join(page["text"] for page in pages)

    return convert


def with_docling():
    from docling.document_converter import DocumentConverter

    converter = DocumentConverter()

    def convert(path):
        document = converter.convert(path).document
        return len(document.pages), document.export_to_markdown()

    return convert


if __name__ == "__main__":
    library, port = sys.argv[1:]
    convert, app = {"pymupdf4llm": with_pymupdf4llm, "docling": with_docling}[library](), FastAPI()

    # One file at a time: neither is safe in threads, and each uses all cores for its models.
    @app.post("/v1/convert")
    async def answer(file: UploadFile):
        with tempfile.NamedTemporaryFile(suffix=".pdf", buffering=0) as copy:
            copy.write(await file.read())
            pages, markdown = convert(copy.name)
        return {"pages": [{"page": number + 1} for number in range(pages)], "markdown": markdown}

    app.get("/v1/models")(lambda: {"data": [{"id": library}]})
    uvicorn.run(app, host="127.0.0.1", port=int(port))
