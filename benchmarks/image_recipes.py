"""The transforms that image models are commonly trained and evaluated with."""

from torchvision import transforms

SIDE, RESIZED = 224, 256
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def normalized(*steps):
    return transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(MEAN, STD)])


def imagenet():
    return normalized(transforms.RandomResizedCrop(SIDE), transforms.RandomHorizontalFlip())


def evaluation():
    return normalized(transforms.Resize(RESIZED), transforms.CenterCrop(SIDE))


def timm_training():
    """DeiT's: a bicubic crop, RandAugment and random erasing."""
    import timm.data

    return timm.data.create_transform(
        input_size=SIDE,
        is_training=True,
        interpolation="bicubic",
        auto_augment="rand-m9-mstd0.5-inc1",
        re_mode="pixel",
        re_prob=0.25,
        mean=MEAN,
        std=STD,
    )


class Views:
    """Several independent augmentations of one image, as contrastive training takes."""

    def __init__(self, augment, count):
        self.augment, self.count = augment, count

    def __call__(self, image):
        return [self.augment(image) for _ in range(self.count)]


def two_views():
    """SimCLR's."""
    colours = transforms.ColorJitter(brightness=0.8, contrast=0.8, saturation=0.8, hue=0.2)
    augment = normalized(
        transforms.RandomResizedCrop(SIDE),
        transforms.RandomHorizontalFlip(),
        transforms.RandomApply([colours], p=0.8),
        transforms.RandomGrayscale(p=0.2),
        transforms.RandomApply([transforms.GaussianBlur(kernel_size=23)], p=0.5),
    )
    return Views(augment, count=2)
