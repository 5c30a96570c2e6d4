import nnmod as nn
from catalogue import Entry
from nnmod.formats.matconvnet import ffdnet
from nnmod.formats.torch7 import recurrent, waifu2x

ENTRIES = [
    Entry(lambda: nn.TotalVariation(0.3), (2, 2, 3, 4), differentiable=False),
    Entry(nn.AffineTransformMatrixGenerator, (2, 6)),
    Entry(lambda: nn.AffineTransformMatrixGenerator(True, True, True), (2, 4)),
    Entry(lambda: nn.AffineTransformMatrixGenerator(False, True, True), (2, 4)),
    Entry(lambda: nn.AffineGridGeneratorBHWD(3, 4), (2, 2, 3)),
    Entry(nn.BilinearSamplerBHWD, [(2, 4, 5, 2), (2, 2, 3, 2)]),
    Entry(lambda: recurrent.LSTM(3, 2), [(2, 2), (2, 2), (2, 4, 3)]),
    Entry(lambda: recurrent.LSTM(3, 2), [(2, 2), (2, 4, 3)]),
    Entry(lambda: recurrent.VanillaRNN(3, 2), [(2, 2), (2, 4, 3)]),
    Entry(waifu2x.DepthExpand2x, (2, 8, 2, 3), per_sample=False),
    Entry(lambda: ffdnet.SubPixel(2), (2, 8, 2, 3), per_sample=False),
    Entry(lambda: ffdnet.SubPixel(2, inverse=True), (2, 2, 4, 6), per_sample=False),
    Entry(ffdnet.AppendChannels, [(2, 2, 3, 4), (1, 2)], per_sample=False),
    Entry(ffdnet.AppendChannels, [(2, 2, 3, 4), (2, 1, 3, 4)], per_sample=False),
]
