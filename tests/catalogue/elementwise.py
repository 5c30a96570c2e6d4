"""Activations, elementwise parameters, softmax and noise."""

import numpy as np

import nnmod as nn
from catalogue import Entry, positive

UNRESTRICTED_DOMAIN_BUILDERS = [
    *(nn.Abs, nn.ELU, nn.Exp, nn.GELU, nn.HardShrink, nn.HardTanh, nn.LeakyReLU, nn.LogSigmoid),
    *(nn.SiLU, nn.SoftShrink, nn.SoftSign, nn.Square, nn.TanhShrink, nn.Mul, nn.PReLU, nn.SoftMin),
    lambda: nn.AddConstant(np.arange(6) / 10),
    lambda: nn.Clamp(-0.3, 0.8),
    lambda: nn.GELU("tanh"),
    lambda: nn.MulConstant(-1.5),
    lambda: nn.Power(3),
    lambda: nn.SoftPlus(2),
    lambda: nn.Threshold(0.2, -1),
    lambda: nn.CReLU(1),
    nn.GatedLinearUnit,
    lambda: nn.Add(6),
    lambda: nn.CMul(3, 2),
]

ENTRIES = [
    *(Entry(build, (2, 6)) for build in UNRESTRICTED_DOMAIN_BUILDERS),
    *(Entry(build, positive(2, 4)) for build in (nn.Log, nn.Sqrt, lambda: nn.Power(-1.3))),
    Entry(nn.ReLU6, lambda random: random.uniform(-3, 9, (2, 6))),
    Entry(lambda: nn.PReLU(3), (2, 3, 2), per_sample=False),
    Entry(lambda: nn.CAdd(3, 1), (2, 3, 2)),
    Entry(lambda: nn.SoftMax(-1), (2, 2, 3)),
    Entry(nn.SpatialSoftMax, (2, 3, 1, 2)),
    Entry(nn.SpatialLogSoftMax, (2, 3, 1, 2)),
    Entry(nn.RReLU, (2, 6), per_sample=False),
    Entry(nn.SpatialDropout, (2, 3, 1, 2), per_sample=False),
    Entry(nn.VolumetricDropout, (2, 3, 1, 2, 1), per_sample=False),
    Entry(lambda: nn.WhiteNoise(0.5, 0.2), (2, 6), per_sample=False),
    Entry(lambda: nn.GradientReversal(0.3), (2, 3), differentiable=False),
    Entry(lambda: nn.L1Penalty(0.1, True), (2, 3), differentiable=False),
    Entry(nn.ZeroGrad, [(2, 3), (2, 1)], differentiable=False),
]
