"""Recipes for classes from other packages than Torch7's own."""

from ... import layers
from ...core.module import Module
from ...tools.multipliers import freeze
from .fields import Fields
from .recipes import Recipe, register_reader, register_renames, set_after_construction

# Style transfer: fast-neural-style, texture_nets and CycleGAN


@register_reader("nn.InstanceNormalization")
def _read_instance_normalization(fields: Fields) -> Recipe:
    """Every version uses each sample's statistics in both modes, even if it stores running ones."""
    return Recipe({"numChannels": fields["nOutput"], "affine": "weight" in fields})


@register_reader("nn.ShaveImage")
def _read_shave_image(fields: Fields) -> Recipe:
    return Recipe({"pad_l": -fields["size"]})


# dpnn


@register_reader("nn.Inception")
def _read_inception(fields: Fields) -> Recipe:
    """It adds a batch axis to a single image; counting the axis from the end has that effect."""

    def count_axis_from_end(inception: layers.Sequential) -> None:
        for child in inception:
            if isinstance(child, layers.Concat) and child.dimension == 1:
                child.dimension = -3

    return Recipe(finalize=count_axis_from_end)


# torch-rnn


@register_reader("nn.LSTM nn.VanillaRNN")
def _read_recurrent(fields: Fields) -> Recipe:
    for name in ("batchfirst", "maskzero"):
        if name in fields:
            raise ValueError(f"it has the field {name!r}, so it is not torch-rnn's class")
    sizes = {"inputSize": fields["input_dim"], "hiddenSize": fields["hidden_dim"]}
    return Recipe({**sizes, "rememberStates": fields.get("remember_states")})


@register_reader("nn.TemporalAdapter")
def _read_temporal_adapter(fields: Fields) -> Recipe:
    _, inner, _ = fields.get_nested("net").get_raw_list("modules")
    return Recipe({"modules": [fields.convert(inner)]})


@register_reader("nn.LanguageModel")
def _read_language_model(fields: Fields) -> Recipe:
    """Its forward pass resizes each pair of Views to merge and split N and T, as Bottle does."""
    modules: list[Module] = []
    remaining = iter(fields.get_nested("net").get_raw_list("modules"))
    for stored in remaining:
        if stored.class_name != "nn.View":
            modules.append(fields.convert(stored))
            continue
        inner = next(remaining, None)
        if getattr(next(remaining, None), "class_name", None) != "nn.View":
            raise ValueError("each pair of Views in its field 'net' must enclose one module")
        modules.append(layers.Bottle(fields.convert(inner)))
        modules[-1].train = fields.convert(inner).train
    tokens = fields.get_raw_list("idx_to_token")
    if not all(isinstance(token, str) for token in tokens):
        raise ValueError("the field 'idx_to_token' is not a list of strings")
    indices = {token: index for index, token in enumerate(tokens)}
    finalize = set_after_construction(idx_to_token=tokens, token_to_idx=indices)
    return Recipe({"modules": modules}, finalize)


# waifu2x

register_renames("w2nn.AuxiliaryLossTable", index="i")


@register_reader("nn.LeakyReLU w2nn.LeakyReLU")
def _read_leaky_relu(fields: Fields) -> Recipe:
    """waifu2x defined an nn.LeakyReLU of its own before Torch7 had one."""
    return Recipe({"negval": fields.get("negative_scale")})


@register_reader("w2nn.GradWeight")
def _read_gradient_weight(fields: Fields) -> Recipe:
    return Recipe({"lam": -fields["constant_scalar"]})


@register_reader("w2nn.EdgeFilter w2nn.RandomBinaryConvolution")
def _read_fixed_convolution(fields: Fields) -> Recipe:
    return Recipe(finalize=freeze)
