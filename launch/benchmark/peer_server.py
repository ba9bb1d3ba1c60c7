"""Two libraries behind OpenAI's routes: `peer_server.py onnx|faster-whisper FOLDER PORT`."""

import base64
import os
import sys

# Otherwise ONNX Runtime reports its use to Microsoft.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
import uvicorn
from fastapi import FastAPI, UploadFile
from faster_whisper import BatchedInferencePipeline, WhisperModel
from tokenizers import Tokenizer

BATCH = 8
CORES = len(os.sched_getaffinity(0))
app = FastAPI()


def onnx(folder):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = CORES
    session = onnxruntime.InferenceSession(f"{folder}/onnx/model_quantized.onnx", options)
    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    tokenizer.no_padding()
    tokenizer.enable_truncation(256)

    @app.post("/v1/embeddings")
    def embed(body: dict):
        rows, data = [each.ids for each in tokenizer.encode_batch(body["input"])], []
        # Sorted by length, so that a batch holds little padding.
        order = sorted(range(len(rows)), key=lambda index: -len(rows[index]))
        for start in range(0, len(order), BATCH):
            batch = order[start : start + BATCH]
            ids = np.array([rows[i] + [0] * (len(rows[batch[0]]) - len(rows[i])) for i in batch])
            mask = np.sign(ids)
            inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
            sums = (session.run(None, inputs)[0] * mask[..., None].astype(np.float32)).sum(1)
            for index, vector in zip(batch, sums, strict=True):
                encoded = base64.b64encode(vector / np.linalg.norm(vector)).decode()
                data.append({"index": index, "embedding": encoded})
        return {"data": sorted(data, key=lambda each: each["index"])}


def faster_whisper(folder):
    model = BatchedInferencePipeline(WhisperModel(folder, compute_type="int8", cpu_threads=CORES))

    @app.post("/v1/audio/transcriptions")
    def transcribe(file: UploadFile):
        pieces, _ = model.transcribe(file.file, batch_size=BATCH, beam_size=1, temperature=0)
        return {"text": "".join(piece.text for piece in pieces)}


if __name__ == "__main__":
    library, folder, port = sys.argv[1:]
    {"onnx": onnx, "faster-whisper": faster_whisper}[library](folder)
    app.get("/v1/models")(lambda: {"data": [{"id": folder}]})
    uvicorn.run(app, host="127.0.0.1", port=int(port))
