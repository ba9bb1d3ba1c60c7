"""The expected answer: transformers' own processor and `generate`, in float32.

Messages are in transformers' chat format. Media parts are

    {"type": "image", "image": PIL_IMAGE}
    {"type": "video", "video": FRAMES, "fps": 10}
    {"type": "audio", "audio": FLOAT_SAMPLES}

where FRAMES is every frame of the clip, as uint8 [height, width, 3], and the processor samples
them. For frames that are already sampled, give `"metadata"` in place of `"fps"`: a dict with
`total_num_frames`, `fps`, `duration` and `frames_indices`.
"""

from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
import transformers as tf
from transformers.video_utils import VideoMetadata


@contextmanager
def one_thread():
    """On tiny models, threads that wait for each other cost far more than they save."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class Oracle:
    def __init__(self, directory: Path):
        config = tf.AutoConfig.from_pretrained(directory)
        self.has_vision = hasattr(config, "vision_config")
        has_media = self.has_vision or hasattr(config, "audio_config")
        model_class = tf.AutoModelForMultimodalLM if has_media else tf.AutoModelForCausalLM
        self.model = model_class.from_pretrained(directory, dtype=torch.float32).eval()
        processor_class = tf.AutoProcessor if has_media else tf.AutoTokenizer
        self.processor = processor_class.from_pretrained(directory)
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)

    def inputs(self, messages, **image_options):
        """The model's inputs. `image_options` go to the image processor."""
        text = self.processor.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False
        )
        # As the processors' and the tokenizers' own apply_chat_template decide it.
        start = self.tokenizer.bos_token
        add_start = self.has_vision and not (start and text.startswith(start))
        common = {"add_special_tokens": add_start, "return_tensors": "pt"}
        parts = [part for m in messages if isinstance(m["content"], list) for part in m["content"]]
        if images := [part["image"] for part in parts if part["type"] == "image"]:
            common |= {"images": [images], "images_kwargs": image_options}
        if clips := [self._sampled(part) for part in parts if part["type"] == "video"]:
            videos, metadata = map(list, zip(*clips, strict=True))
            sampled = {"video_metadata": metadata, "do_sample_frames": False}
            common |= {"videos": [videos], "videos_kwargs": sampled}
        if sounds := [part["audio"] for part in parts if part["type"] == "audio"]:
            common |= {"audio": sounds, "sampling_rate": 16000}
        inputs = self.processor(text=[text], **common)
        if self.model.config.model_type != "gemma3":  # whose masks find the images by them
            inputs.pop("token_type_ids", None)
        if "pixel_values" in inputs:  # Llama 4's are bfloat16
            inputs["pixel_values"] = inputs["pixel_values"].float()
        return inputs

    def generate(self, messages, max_tokens, *, ignore_eos=False, **image_options):
        """Greedy: the prompt's ids, the new ids (with any end token), and the logprob of each."""
        inputs = self.inputs(messages, **image_options)
        with torch.inference_mode():
            result = self.model.generate(
                **inputs,
                max_new_tokens=max_tokens,
                do_sample=False,
                use_cache=True,
                output_logits=True,
                return_dict_in_generate=True,
                **({"eos_token_id": None} if ignore_eos else {}),
            )
        prompt_ids = inputs["input_ids"][0].tolist()
        token_ids = result.sequences[0, len(prompt_ids) :].tolist()
        logprobs = torch.cat(result.logits).log_softmax(-1)[range(len(token_ids)), token_ids]
        return prompt_ids, token_ids, logprobs.tolist()

    def _sampled(self, part):
        frames = np.stack(part["video"])
        if "metadata" in part:
            return frames, VideoMetadata(**part["metadata"])
        metadata = VideoMetadata(len(frames), part["fps"], duration=len(frames) / part["fps"])
        videos = self.processor.video_processor
        if isinstance(videos, tf.Gemma4VideoProcessor):  # it takes a count, whatever the length
            numbers = videos.sample_frames(metadata, min(videos.num_frames, len(frames)))
        else:
            numbers = videos.sample_frames(metadata, fps=videos.fps or 2)
        metadata.frames_indices = [int(number) for number in numbers]
        return frames[metadata.frames_indices], metadata
