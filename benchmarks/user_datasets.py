"""Datasets as people write them for themselves, with nothing of seqloader's in them.

About half only index, slice and cast what is in memory or mapped. The others open files, tokenize,
draw random numbers or bring a collate, and so have to be read by sample.
"""

import random
import string
import wave
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset, Subset
from torchvision import io, transforms
from torchvision.transforms import functional, v2

from benchmarks import library

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def generator():
    return np.random.default_rng(0)


def labels(count):
    return generator().integers(0, 10, count).tolist()


def photographs(directory, count):
    return [path for path, _ in library.image_folder(count, directory).samples]


def made_up_text(count, mean_words):
    """Some texts, and a WordPiece tokenizer that has to split a fifth of their vocabulary."""
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    rng, letters = generator(), list(string.ascii_lowercase)
    words = ["".join(rng.choice(letters, size)) for size in rng.integers(2, 9, 5_000)]
    pieces = ["[PAD]", "[UNK]", *letters, *(f"##{each}" for each in letters), *words[:4_000]]
    vocabulary = {piece: number for number, piece in enumerate(dict.fromkeys(pieces))}
    model = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    model.normalizer = normalizers.BertNormalizer()
    model.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    texts = [
        " ".join(words[rank % len(words)] for rank in rng.zipf(1.3, size))
        for size in 2 + rng.poisson(mean_words, count)
    ]
    return texts, PreTrainedTokenizerFast(tokenizer_object=model, pad_token="[PAD]")


class CastFeatures(Dataset):
    def __init__(self, count, directory):
        self.features = generator().standard_normal((count, 80))
        self.targets = np.array(labels(count))

    def __len__(self):
        return len(self.features)

    def __getitem__(self, i):
        x = torch.tensor(self.features[i], dtype=torch.float32)
        return x, torch.tensor(self.targets[i], dtype=torch.int64)


class SlidingSeries(Dataset):
    def __init__(self, count, directory, context=120, horizon=24):
        self.context, self.horizon = context, horizon
        self.series = generator().standard_normal((count + context + horizon, 8))
        self.clock = generator().random((len(self.series), 3))

    def __len__(self):
        return len(self.series) - self.context - self.horizon

    def __getitem__(self, start):
        split = start + self.context
        end = split + self.horizon
        return self.series[start:split], self.clock[start:end], self.series[split:end]


class Pretokenized(Dataset):
    def __init__(self, count, directory):
        texts, tokenizer = made_up_text(count, 70)
        self.encodings = tokenizer(texts, padding="max_length", truncation=True, max_length=128)
        self.labels = labels(count)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, i):
        item = {key: torch.tensor(rows[i]) for key, rows in self.encodings.items()}
        item["label"] = torch.tensor(self.labels[i])
        return item


class TransformedSplit(Dataset):
    def __init__(self, count, directory):
        digits = library.mnist(60_000, directory)
        self.transform, digits.transform = digits.transform, None
        self.split = Subset(digits, generator().permutation(len(digits))[:count].tolist())

    def __len__(self):
        return len(self.split)

    def __getitem__(self, i):
        image, label = self.split[i]
        if self.transform is not None:
            image = self.transform(image)
        return image, label


class FrameRows(Dataset):
    def __init__(self, count, directory):
        self.frame = pd.DataFrame(generator().random((count, 20))).add_prefix("feature")
        self.prices = pd.Series(generator().random(count))

    def __len__(self):
        return len(self.frame)

    def __getitem__(self, i):
        if torch.is_tensor(i):
            i = i.tolist()
        return self.frame.iloc[i].values.astype(np.float32), np.float32(self.prices.iloc[i])


class NextTokens(Dataset):
    def __init__(self, count, directory, block=256):
        path, self.block = directory / "tokens.bin", block
        generator().integers(0, 50_000, count * block + 1, np.uint16).tofile(path)
        self.tokens = np.memmap(path, np.uint16, "r")

    def __len__(self):
        return (len(self.tokens) - 1) // self.block

    def __getitem__(self, i):
        start = i * self.block
        chunk = torch.from_numpy(self.tokens[start : start + self.block + 1].astype(np.int64))
        return chunk[:-1], chunk[1:]


class Ratings(Dataset):
    def __init__(self, count, directory):
        self.records = [
            {"user": user, "film": film, "stars": 1 + film % 5, "genres": [user % 2] * 12}
            for user, film in generator().integers(0, 9_000, (count, 2)).tolist()
        ]

    def __len__(self):
        return len(self.records)

    def __getitem__(self, i):
        record = self.records[i]
        return {
            "user": record["user"],
            "film": record["film"],
            "genres": torch.FloatTensor(record["genres"]),
            "stars": torch.tensor(record["stars"]).float(),
        }


class TinyImages(Dataset):
    def __init__(self, count, directory):
        cifar = library.cifar(count, directory)
        self.pixels, self.labels, self.transform = cifar.data, cifar.targets, cifar.transform

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, i):
        return self.transform(Image.fromarray(self.pixels[i])), self.labels[i]


class Spectra(Dataset):
    def __init__(self, count, directory):
        with h5py.File(directory / "spectra.h5", "w") as file:
            file["counts"] = generator().integers(0, 4_096, (count, 1_024), np.int16)
            file["redshift"] = generator().random(count, np.float32)
        file = h5py.File(directory / "spectra.h5")
        self.counts, self.redshift = file["counts"], file["redshift"]

    def __len__(self):
        return len(self.counts)

    def __getitem__(self, i):
        return self.counts[i].astype("float32"), self.redshift[i]


class JitteredJpegs(Dataset):
    def __init__(self, count, directory):
        self.paths, self.labels = photographs(directory, count), labels(count)
        self.transform = transforms.Compose(
            [
                transforms.RandomResizedCrop(224),
                transforms.ColorJitter(0.3, 0.3),
                transforms.ToTensor(),
                transforms.Normalize(*IMAGENET),
            ]
        )

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, i):
        return self.transform(Image.open(self.paths[i]).convert("RGB")), self.labels[i]


class RotatedJpegs(JitteredJpegs):
    def __init__(self, count, directory):
        super().__init__(count, directory)
        self.transform = transforms.Compose(
            [
                transforms.Resize((224, 224)),
                transforms.RandomHorizontalFlip(),
                transforms.RandomRotation(15),
                transforms.ColorJitter(brightness=0.2, contrast=0.2, saturation=0.2),
                transforms.ToTensor(),
                transforms.Normalize(*IMAGENET),
            ]
        )

    def __getitem__(self, i):
        try:
            image = Image.open(self.paths[i]).convert("RGB")
        except OSError:
            return self[(i + 1) % len(self)]
        return self.transform(image), torch.tensor(self.labels[i])


class AnnotatedJpegs(Dataset):
    def __init__(self, count, directory):
        self.index = pd.DataFrame({"path": photographs(directory, count), "label": labels(count)})
        self.transform = v2.Compose(
            [v2.Resize(256), v2.CenterCrop(224), v2.ToDtype(torch.float32, scale=True)]
        )

    def __len__(self):
        return len(self.index)

    def __getitem__(self, i):
        row = self.index.iloc[i]
        return self.transform(io.read_image(row["path"])), row["label"]


class Segmentation(Dataset):
    def __init__(self, count, directory):
        self.paths = [Path(path) for path in photographs(directory, count)]
        for path in self.paths:
            Image.open(path).convert("L").point(lambda v: v // 64).save(path.with_suffix(".png"))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, i):
        image, mask = Image.open(self.paths[i]), Image.open(self.paths[i].with_suffix(".png"))
        left, top = random.randrange(image.width - 256), random.randrange(image.height - 256)
        box = left, top, left + 256, top + 256
        return functional.to_tensor(image.crop(box)), np.asarray(mask.crop(box), np.int64)


class Captions(Dataset):
    def __init__(self, count, directory):
        self.paths = photographs(directory, count)
        self.captions, self.tokenizer = made_up_text(count, 10)
        self.transform = transforms.Compose(
            [
                transforms.RandomResizedCrop(224),
                transforms.RandomHorizontalFlip(),
                transforms.ToTensor(),
                transforms.Normalize(*IMAGENET),
            ]
        )

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, i):
        image = self.transform(Image.open(self.paths[i]).convert("RGB"))
        return image, torch.tensor(self.tokenizer(self.captions[i])["input_ids"])


def collate_captions(pairs):
    images = torch.stack([image for image, _ in pairs])
    return images, pad_sequence([ids for _, ids in pairs], batch_first=True)


class Utterances(Dataset):
    def __init__(self, count, directory, samples=32_000):
        self.paths = [str(directory / f"{number}.wav") for number in range(count)]
        self.labels, self.samples, rng = labels(count), samples, generator()
        self.window = torch.hann_window(400)
        for path, length in zip(self.paths, rng.integers(16_000, 48_000, count), strict=True):
            with wave.open(path, "wb") as file:
                file.setnchannels(1)
                file.setsampwidth(2)
                file.setframerate(16_000)
                file.writeframes(rng.bytes(2 * length))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, i):
        with wave.open(self.paths[i]) as file:
            pcm = np.frombuffer(file.readframes(self.samples), np.int16)
        signal = torch.from_numpy(np.pad(pcm, (0, self.samples - len(pcm)))) / 2**15
        spectrum = torch.stft(signal, 400, 160, window=self.window, return_complex=True)
        return spectrum.abs().log1p(), self.labels[i]


class Reviews(Dataset):
    def __init__(self, count, directory):
        self.texts, self.tokenizer = made_up_text(count, 70)
        self.labels = labels(count)

    def __len__(self):
        return len(self.texts)

    def __getitem__(self, i):
        encoded = self.tokenizer(
            self.texts[i], padding="max_length", truncation=True, max_length=128
        )
        ids, mask = torch.tensor(encoded["input_ids"]), torch.tensor(encoded["attention_mask"])
        return ids, mask, self.labels[i]


class Translations(Dataset):
    def __init__(self, count, directory):
        rng = generator()
        self.pairs = [
            [rng.integers(1, 8_000, length).tolist() for length in lengths]
            for lengths in rng.integers(5, 60, (count, 2))
        ]

    def __len__(self):
        return len(self.pairs)

    def __getitem__(self, i):
        source, target = self.pairs[i]
        return torch.tensor(source), torch.tensor(target)


def collate_translations(pairs):
    sources, targets = (pad_sequence(side, batch_first=True) for side in zip(*pairs, strict=True))
    return sources, sources != 0, targets


class SampledNegatives(Dataset):
    def __init__(self, count, directory, items=5_000):
        self.clicks, self.items = generator().integers(0, items, (count, 2)).tolist(), items
        self.seen = {tuple(click) for click in self.clicks}

    def __len__(self):
        return len(self.clicks)

    def __getitem__(self, i):
        user, liked = self.clicks[i]
        other = np.random.randint(self.items)
        while (user, other) in self.seen:
            other = np.random.randint(self.items)
        return user, liked, other


class PointClouds(Dataset):
    def __init__(self, count, directory):
        self.paths, rng = [directory / f"{number}.npy" for number in range(count)], generator()
        for path in self.paths:
            np.save(path, rng.standard_normal((2_048, 3), np.float32))
        self.labels = labels(count)

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, i):
        points = np.load(self.paths[i])
        points = points[np.random.choice(len(points), 1_024, replace=False)]
        return (points - points.mean(0)) * random.uniform(0.8, 1.25), self.labels[i]
