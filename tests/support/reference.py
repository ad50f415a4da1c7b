"""The backbone as its publisher runs it: float32 PyTorch."""

import numpy as np
from PIL import Image

MEAN, SPREAD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def reference_backbone(model):
    import torch
    import transformers

    torch.set_num_threads(1)
    network = transformers.AutoModel.from_pretrained(model).eval()

    def tokens(image, rows, columns):
        resized = image.resize((columns * 14, rows * 14), Image.Resampling.BICUBIC)
        pixels = (np.asarray(resized, np.float32) / 255 - MEAN) / SPREAD
        with torch.inference_mode():
            hidden = network(torch.from_numpy(pixels).permute(2, 0, 1)[None]).last_hidden_state[0]
        hidden = torch.nn.functional.normalize(hidden, dim=1).numpy()
        return hidden[0], hidden[-rows * columns :]

    return tokens
