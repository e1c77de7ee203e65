"""DINOv2 without registers and the original ViT, as transformers stores them.

NumPy and Keras are imported only where a network is built, so that checking a recipe does not wait for them.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Self

from pydantic import BaseModel, PositiveFloat, PositiveInt, model_validator

from kerasrecipes.models import layer_names

if TYPE_CHECKING:
    import numpy as np

    from kerasrecipes.models.backbones.backbone import GraphBuilder, Tensor
    from kerasrecipes.models.backbones.checkpoint import Checkpoint

# PyTorch's cubic coefficient. Pillow and Keras use -0.5, which moves DINOv2's features by several percent.
CUBIC_COEFFICIENT = -0.75


@dataclass(frozen=True)
class BlockNames:
    """A checkpoint's names for the parts of a transformer block that differ between families."""

    attention_norm: str
    mlp_norm: str
    mlp_hidden: str
    mlp_output: str


@dataclass(frozen=True)
class Transformer:
    """A pre-norm vision transformer with a class token and learned position embeddings."""

    width: int
    depth: int
    heads: int
    mlp_width: int
    patch_size: int
    trained_grid: int  # patches along each side of the checkpoint's position embeddings
    epsilon: float
    layer_scale: bool
    names: BlockNames

    unused_tensors = ("classifier.", "pooler.", "embeddings.mask_token")

    @property
    def stages(self) -> tuple[str, ...]:
        return tuple(f"block{index}" for index in range(1, self.depth + 1))

    def build(self, graph: GraphBuilder, images: Tensor) -> Tensor:
        """Return the class token followed by the patch tokens, after the final norm."""
        tokens = images
        for index, stage in enumerate(self.stages):
            graph.begin_stage(stage)
            graph.begin_unit()
            tokens = tokens if index else self._embed_patches(graph, images)
            tokens = self._build_block(graph, tokens, f"encoder.layer.{index}", stage)
        return graph.add_layer_norm(tokens, "layernorm", self.epsilon, "final_norm")

    def _embed_patches(self, graph: GraphBuilder, images: Tensor) -> Tensor:
        """Project the patches, with the class token and position embeddings held as a bias for each token.

        Keras has no layer that is only a weight. A leading all-zero patch yields its bias: the class token.
        """
        import numpy as np
        from keras import layers

        patch, width, grid = self.patch_size, self.width, self.trained_grid
        rows, columns = images.shape[1] // patch, images.shape[2] // patch
        patches = layers.Reshape((rows, patch, columns, patch * 3), name="patch_grid")(images)
        patches = layers.Permute((1, 3, 2, 4), name="patch_order")(patches)
        patches = layers.Reshape((rows * columns, patch * patch * 3), name="patches")(patches)
        patches = layers.ZeroPadding1D((1, 0), name="class_token_slot")(patches)

        def read_weights(checkpoint: Checkpoint) -> list[np.ndarray]:
            kernel = checkpoint.read("embeddings.patch_embeddings.projection.weight", width, 3, patch, patch)
            bias = checkpoint.read("embeddings.patch_embeddings.projection.bias", width)
            class_token = checkpoint.read("embeddings.cls_token", 1, 1, width)[0]
            positions = checkpoint.read("embeddings.position_embeddings", 1, 1 + grid * grid, width)[0]
            resized = resize_positions(positions[1:].reshape(grid, grid, width), rows, columns).reshape(-1, width)
            return [
                kernel.transpose(2, 3, 1, 0).reshape(-1, width),
                np.concatenate([class_token + positions[0], resized + bias]),
            ]

        embedding = layers.EinsumDense(
            "abc,cd->abd",
            output_shape=(1 + rows * columns, width),
            bias_axes="bd",
            kernel_initializer=graph.get_initializer(),
            bias_initializer=graph.get_initializer("truncated_normal"),
            name="embeddings",
        )
        return graph.apply(embedding, patches, read_weights)

    def _build_block(self, graph: GraphBuilder, tokens: Tensor, source: str, name: str) -> Tensor:
        names, norm_name = self.names, name + layer_names.ATTENTION_NORM_SUFFIX
        branch = graph.add_layer_norm(tokens, f"{source}.{names.attention_norm}", self.epsilon, norm_name)
        branch = graph.add_attention(branch, f"{source}.attention", self.heads, f"{name}_attention")
        tokens = self._add_residual(graph, tokens, branch, f"{source}.layer_scale1", f"{name}_attention")
        branch = graph.add_layer_norm(tokens, f"{source}.{names.mlp_norm}", self.epsilon, f"{name}_mlp_norm")
        branch = graph.add_dense(branch, [f"{source}.{names.mlp_hidden}"], self.mlp_width, f"{name}_mlp_hidden")
        branch = graph.add_gelu(branch, f"{name}_gelu")
        branch = graph.add_dense(branch, [f"{source}.{names.mlp_output}"], self.width, f"{name}_mlp_output")
        return self._add_residual(graph, tokens, branch, f"{source}.layer_scale2", f"{name}_mlp")

    def _add_residual(
        self, graph: GraphBuilder, tokens: Tensor, branch: Tensor, scale_source: str, name: str
    ) -> Tensor:
        if self.layer_scale:
            branch = graph.add_layer_scale(branch, f"{scale_source}.lambda1", f"{name}_scale")
        return graph.add_residual(tokens, branch, name)


def resize_positions(positions: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """Resize a (height, width, channels) grid to `rows` and `columns`, without antialiasing or aligned corners."""
    height, width, _ = positions.shape
    resized_rows = (_compute_resize_matrix(height, rows) @ positions.reshape(height, -1)).reshape(rows, width, -1)
    return (_compute_resize_matrix(width, columns) @ resized_rows).astype("float32")


def _compute_resize_matrix(source: int, target: int) -> np.ndarray:
    """Return the (target, source) matrix that resizes one axis."""
    import numpy as np

    centers = (np.arange(target)[:, None] + 0.5) * source / target - 0.5
    taps = np.floor(centers).astype(int) + np.arange(-1, 3)
    distance = np.abs(taps - centers)
    near = ((CUBIC_COEFFICIENT + 2) * distance - (CUBIC_COEFFICIENT + 3)) * distance**2 + 1
    far = CUBIC_COEFFICIENT * (((distance - 5) * distance + 8) * distance - 4)
    matrix = np.zeros((target, source))
    # Taps beyond the border repeat the border's value.
    np.add.at(matrix, (np.arange(target)[:, None], taps.clip(0, source - 1)), np.where(distance <= 1, near, far))
    return matrix


class TransformerConfig(BaseModel):
    """The keys of config.json that DINOv2 and ViT share, with transformers' defaults for a ViT."""

    hidden_size: PositiveInt = 768
    num_hidden_layers: PositiveInt = 12
    num_attention_heads: PositiveInt = 12
    image_size: PositiveInt = 224
    patch_size: PositiveInt = 16
    layer_norm_eps: PositiveFloat = 1e-12
    # Other values make variants that are not built here.
    hidden_act: Literal["gelu"] = "gelu"
    num_channels: Literal[3] = 3
    qkv_bias: Literal[True] = True

    @model_validator(mode="after")
    def _validate_head_count(self) -> Self:
        if (width := self.hidden_size) % self.num_attention_heads:
            raise ValueError(f"expected num_attention_heads to divide {width}, found {self.num_attention_heads}")
        return self

    def _create_transformer(self, mlp_width: int, names: BlockNames, layer_scale: bool) -> Transformer:
        return Transformer(
            width=self.hidden_size,
            depth=self.num_hidden_layers,
            heads=self.num_attention_heads,
            mlp_width=mlp_width,
            patch_size=self.patch_size,
            trained_grid=self.image_size // self.patch_size,
            epsilon=self.layer_norm_eps,
            layer_scale=layer_scale,
            names=names,
        )


class Dinov2Config(TransformerConfig):
    patch_size: PositiveInt = 14
    layer_norm_eps: PositiveFloat = 1e-6
    mlp_ratio: PositiveFloat = 4
    use_swiglu_ffn: Literal[False] = False

    def to_architecture(self) -> Transformer:
        names = BlockNames("norm1", "norm2", "mlp.fc1", "mlp.fc2")
        return self._create_transformer(int(self.hidden_size * self.mlp_ratio), names, layer_scale=True)


class ViTConfig(TransformerConfig):
    intermediate_size: PositiveInt = 3072

    def to_architecture(self) -> Transformer:
        names = BlockNames("layernorm_before", "layernorm_after", "intermediate.dense", "output.dense")
        return self._create_transformer(self.intermediate_size, names, layer_scale=False)


DINOV2_SMALL = Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518).to_architecture()
DINOV2_BASE = Dinov2Config(image_size=518).to_architecture()
VIT_BASE = ViTConfig().to_architecture()
