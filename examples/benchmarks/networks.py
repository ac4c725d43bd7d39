"""The benchmark's models, each written once over the layers of any library. None has a norm."""

from typing import Any


def unet(net: Any, x: Any, widths: tuple[int, ...] = (32, 64, 128, 256)) -> Any:
    def block(x: Any, width: int) -> Any:
        return net.relu(net.conv(net.relu(net.conv(x, width, 3)), width, 3))

    skips = []
    for width in widths[:-1]:
        skips.append(block(x, width))
        x = net.max_pool(skips[-1], 2, 2)
    x = block(x, widths[-1])
    for width in reversed(widths[:-1]):
        x = block(net.join(net.up(x, width, 2, 2), skips.pop()), width)
    return net.conv(x, 2, 1)


def volume_unet(net: Any, x: Any) -> Any:
    return unet(net, x, (16, 32, 64))


def resnet(net: Any, x: Any) -> Any:
    """ResNet-18."""
    x = net.max_pool(net.relu(net.conv(x, 64, 7, 2)), 3, 2)
    for width, stride in (
        (64, 1),
        (64, 1),
        (128, 2),
        (128, 1),
        (256, 2),
        (256, 1),
        (512, 2),
        (512, 1),
    ):
        y = net.conv(net.relu(net.conv(x, width, 3, stride)), width, 3)
        x = net.relu(y + (x if stride == 1 else net.conv(x, width, 1, stride)))
    return net.conv(net.mean(x), 100, 1)


def mobilenet(net: Any, x: Any) -> Any:
    """The first five stages of MobileNetV2."""
    x = net.conv(net.relu(net.conv(net.relu(net.conv(x, 32, 3, 2)), 32, 3, groups=32)), 16, 1)
    inputs = 16
    for width, blocks, stride in (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1):
        for block in range(blocks):
            y = net.relu(net.conv(x, 6 * inputs, 1))
            y = net.relu(net.conv(y, 6 * inputs, 3, 1 if block else stride, groups=6 * inputs))
            y = net.conv(y, width, 1)
            x, inputs = x + y if block else y, width
    return net.conv(net.mean(x), 100, 1)


def cyclegan(net: Any, x: Any) -> Any:
    """Its generator, with six residual blocks and half the width."""
    x = net.relu(net.conv(x, 32, 7, mode="reflect"))
    for width in 64, 128:
        x = net.relu(net.conv(x, width, 3, 2))
    for _ in range(6):
        x = x + net.conv(net.relu(net.conv(x, 128, 3, mode="reflect")), 128, 3, mode="reflect")
    for width in 64, 32:
        x = net.relu(net.up(x, width, 3, 2))
    return net.tanh(net.conv(x, 3, 7, mode="reflect"))


def vocoder(net: Any, x: Any) -> Any:
    """A generator like HiFi-GAN's."""
    x = net.conv(x, 256, 7)
    for width, stride in (128, 8), (64, 8), (32, 4):
        x = net.up(net.leaky_relu(x), width, 2 * stride, stride)
        for size, dilation in (3, 1), (7, 3), (11, 5):
            y = net.conv(net.leaky_relu(x), width, size, dilation=dilation)
            x = x + net.conv(net.leaky_relu(y), width, size)
    return net.tanh(net.conv(net.leaky_relu(x), 1, 7))


def dcgan(net: Any, x: Any) -> Any:
    """Its generator for 64 x 64 images."""
    x = net.up(x, 512, 4, 1, padding=0)
    for width in 256, 128, 64, 3:
        x = net.up(net.relu(x), width, 4, 2)
    return net.tanh(x)
