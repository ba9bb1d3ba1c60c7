"""`dynamo-mm transcribe`, without a server."""

import asyncio
from types import SimpleNamespace

from dynamo_mm.client.transcripts import RecordingFile, TranscriptJob
from tests.support.sounds import tones, wav_bytes


def test_an_edited_transcript_and_a_file_of_the_users_stay(tmp_path):
    card = {"id": "whisper", "task": "transcribe"}
    whole = card | {"fingerprint": "1"}
    heard = {"language": "en", "duration": 1, "segments": [{"start": 0, "end": 1, "text": "Hi"}]}
    file = RecordingFile(tmp_path / "a.wav", tmp_path / "a.txt")
    file.source.write_bytes(wav_bytes(tones(1)))

    def run(listed):
        async def call(path, *_, **__):
            body = {"/v1/models": {"data": [listed]}, "/v1/models/whisper": whole}.get(path, heard)
            return SimpleNamespace(status=200, body=body, error=None, checked=lambda: body)

        connection = SimpleNamespace(call=call, timeout=60, url="")
        asyncio.run(TranscriptJob([file], "text", {}).run(connection, 1, None))
        return file.output.read_text()

    file.output.write_text("notes")
    assert run(whole) == run(whole) == "notes"
    file.output.unlink()
    assert run(card | {"loaded": False}) == "Hi\n"
    file.output.write_text("mine")
    assert run(whole) == "mine"
