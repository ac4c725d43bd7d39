"""The benchmark's models, each written once over the layers of any library."""

from typing import Any


def resnet(net: Any, x: Any) -> Any:
    """ResNet-50. Each branch starts faint, as is usual, or the gradients would be chaotic."""

    def layer(x: Any, width: int, size: int, stride: int = 1, gain: float = 1) -> Any:
        return net.norm(net.conv(x, width, size, stride, bias=False), "batch", gain)

    x = net.max_pool(net.relu(layer(x, 64, 7, 2)), 3, 2)
    for width, blocks, stride in (64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2):
        for block in range(blocks):
            y = net.relu(layer(net.relu(layer(x, width, 1)), width, 3, 1 if block else stride))
            y = layer(y, 4 * width, 1, gain=0.1)
            x = net.relu(y + (x if block else layer(x, 4 * width, 1, stride)))
    return net.conv(net.mean(x), 1000, 1)


def efficientnet(net: Any, x: Any) -> Any:
    """EfficientNet-B0."""

    def layer(x: Any, width: int, size: int, stride: int = 1, groups: int = 1) -> Any:
        return net.norm(net.conv(x, width, size, stride, groups=groups, bias=False), "batch")

    def block(x: Any, expansion: int, width: int, size: int, stride: int) -> Any:
        inputs = net.channels(x)
        inner = expansion * inputs
        y = net.silu(layer(x, inner, 1)) if expansion > 1 else x
        y = net.silu(layer(y, inner, size, stride, groups=inner))
        gate = net.conv(net.silu(net.conv(net.mean(y), inputs // 4, 1)), inner, 1)
        y = layer(y * net.sigmoid(gate), width, 1)
        return x + y if y.shape == x.shape else y

    x = block(net.silu(layer(x, 32, 3, 2)), 1, 16, 3, 1)
    stages = (24, 2, 3, 2), (40, 2, 5, 2), (80, 3, 3, 2), (112, 3, 5, 1), (192, 4, 5, 2)
    for width, blocks, size, stride in (*stages, (320, 1, 3, 1)):
        for i in range(blocks):
            x = block(x, 6, width, size, 1 if i else stride)
    return net.conv(net.mean(net.silu(layer(x, 1280, 1))), 1000, 1)


def mobilenet(net: Any, x: Any) -> Any:
    """MobileNetV2."""

    def layer(x: Any, width: int, size: int, stride: int = 1, groups: int = 1) -> Any:
        return net.norm(net.conv(x, width, size, stride, groups=groups, bias=False), "batch")

    x = layer(net.relu6(layer(net.relu6(layer(x, 32, 3, 2)), 32, 3, groups=32)), 16, 1)
    stages = (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)
    for width, blocks, stride in stages:
        for i in range(blocks):
            inner = 6 * net.channels(x)
            y = layer(net.relu6(layer(x, inner, 1)), inner, 3, 1 if i else stride, groups=inner)
            y = layer(net.relu6(y), width, 1)
            x = x + y if i else y
    return net.conv(net.mean(net.relu6(layer(x, 1280, 1))), 1000, 1)


def convnext(net: Any, x: Any) -> Any:
    """ConvNeXt, with half the widths of its tiny model."""
    for stage, (width, blocks) in enumerate([(48, 2), (96, 2), (192, 6), (384, 2)]):
        if stage:
            x = net.conv(net.norm(x, "layer"), width, 2, 2, padding=0)
        else:
            x = net.norm(net.conv(x, width, 4, 4, padding=0), "layer")
        for _ in range(blocks):
            y = net.norm(net.conv(x, width, 7, groups=width), "layer")
            x = x + net.scale(net.dense(net.gelu(net.dense(y, 4 * width)), width))
    return net.dense(net.norm(net.mean(x), "layer"), 1000)


def decoder(net: Any, x: Any) -> Any:
    """That of a diffusion model's VAE, with narrower layers."""

    def layer(x: Any, width: int) -> Any:
        return net.conv(net.silu(net.norm(x, "group")), width, 3)

    def block(x: Any, width: int) -> Any:
        y = layer(layer(x, width), width)
        return y + (x if y.shape == x.shape else net.conv(x, width, 1))

    x = block(net.conv(x, 128, 3), 128)
    y = net.norm(x, "group")
    x = block(x + net.dense(net.attend(*(net.dense(y, 128) for _ in "qkv")), 128), 128)
    for stage, width in enumerate([128, 128, 64, 32]):
        for _ in range(3):
            x = block(x, width)
        if stage < 3:
            x = net.conv(net.doubled(x), width, 3)
    return layer(x, 3)


def nnunet(net: Any, x: Any) -> Any:
    def block(x: Any, width: int, stride: int = 1) -> Any:
        for step in stride, 1:
            x = net.leaky_relu(net.norm(net.conv(x, width, 3, step), "instance"))
        return x

    fine = block(x, 16)
    middle = block(fine, 32, 2)
    x = block(middle, 64, 2)
    for width, skip in (32, middle), (16, fine):
        x = block(net.join(net.up(x, width, 2, 2), skip), width)
    return net.conv(x, 2, 1)


def hifigan(net: Any, x: Any) -> Any:
    """The generator of HiFi-GAN V2."""

    def branch(x: Any, width: int, size: int) -> Any:
        for dilation in 1, 3, 5:
            y = net.conv(net.leaky_relu(x), width, size, dilation=dilation)
            x = x + net.conv(net.leaky_relu(y), width, size)
        return x

    x = net.conv(x, 128, 7)
    for width, stride in (64, 8), (32, 8), (16, 2), (8, 2):
        x = net.up(net.leaky_relu(x), width, 2 * stride, stride)
        x = (branch(x, width, 3) + branch(x, width, 7) + branch(x, width, 11)) / 3
    return net.tanh(net.conv(net.leaky_relu(x), 1, 7))


def esrgan(net: Any, x: Any) -> Any:
    """The trunk of Real-ESRGAN, with 13 of its 69 dense blocks, and half their widths."""
    x = first = net.conv(x, 32, 3)
    for _ in range(13):
        features = [x]
        for _ in range(4):
            features.append(net.leaky_relu(net.conv(net.join(*features), 16, 3)))
        x = x + 0.2 * net.conv(net.join(*features), 32, 3)
    return net.conv(first + net.conv(x, 32, 3), 3, 3)


def dncnn(net: Any, x: Any) -> Any:
    """The denoiser of 17 layers, with its norms folded in."""
    noise = x
    for _ in range(16):
        noise = net.relu(net.conv(noise, 64, 3))
    return x - net.conv(noise, 1, 3)


def dcgan(net: Any, x: Any) -> Any:
    """Its generator for 64 x 64 images."""
    x = net.up(x, 512, 4, 1, padding=0)
    for width in 256, 128, 64, 3:
        x = net.up(net.relu(net.norm(x, "batch")), width, 4, 2)
    return net.tanh(x)
