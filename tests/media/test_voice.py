from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import pytest
import torch

from dynamo_mm.media.voice import CHUNK, RATE, Detector, Recording, find_speech
from dynamo_mm.serving.speech.cuts import cut_to_fit
from tests.media.test_audio import decode

FOLDER = Path(__file__).parents[1] / "api" / "speech"
STORY, GERMAN = (decode((FOLDER / name).read_bytes()) for name in ("story.ogg", "german.ogg"))


@pytest.mark.filterwarnings("ignore:.*torch.jit.load")
def test_the_network_is_sileros():
    model = torch.jit.load(distribution("silero-vad").locate_file("silero_vad/data/silero_vad.jit"))
    sound = torch.from_numpy(STORY[2 * RATE :][: 64 * CHUNK] / 2**15).float()
    expected = [model(chunk, RATE).item() for chunk in sound.split(CHUNK)]
    chunks = torch.cat([torch.zeros(64), sound]).unfold(0, 64 + CHUNK, CHUNK)
    assert Detector().chances(chunks) == pytest.approx(expected, abs=1e-4)
    assert min(expected) < 0.3 and max(expected) > 0.9


def test_sound_that_comes_in_parts_gives_the_same_chances():
    detector, sound = Detector(), STORY[: 10 * RATE]
    cuts = np.sort(np.random.default_rng(0).integers(len(sound), size=100))
    chances = np.concatenate([detector.hear(part) for part in np.split(sound, cuts)])
    assert chances == pytest.approx(Detector().hear(sound), abs=1e-4)


@pytest.mark.parametrize("divisor", [1, 300])
def test_a_flat_voice_is_found_to_its_end_however_faint(divisor):
    voice = np.tile(GERMAN, 12) // divisor
    spans = find_speech(np.concatenate([STORY, voice, np.zeros(9 * RATE, np.int16)]), lambda: None)
    assert sum(map(len, spans)) > 0.95 * (len(STORY) + len(voice))
    assert spans[-1].stop == pytest.approx(len(STORY) + len(voice), abs=RATE / 2)


@pytest.mark.parametrize("seed", range(10))
def test_pieces_fit_the_window_and_hold_all_speech_but_no_long_pause(seed):
    random = np.random.default_rng(seed)
    edges = (RATE * (0.3 + random.exponential([12, 3], (15, 2)))).cumsum().astype(int).tolist()
    speech = list(map(range, [0, *edges[1::2]], edges[::2]))
    samples = random.integers(-99, 99, edges[-1], np.int16)
    recording = Recording(samples, speech)
    pieces = cut_to_fit(recording, 30 * RATE)
    assert max(map(len, pieces)) <= 30 * RATE
    ends = [end for piece in pieces for end in (piece.start, piece.stop)]
    assert ends == sorted(ends)
    held = [recording.speech_in(piece) for piece in pieces]
    assert sum(len(span) for spans in held for span in spans) == sum(map(len, speech))
    for piece, spans in zip(pieces, held, strict=True):
        bounds = [piece.start, *(end for s in spans for end in (s.start, s.stop)), piece.stop]
        assert np.diff(bounds)[::2].max() < 3.5 * RATE
