"""The licences of published weights, from the `license` field of each repository's Hugging Face model card."""

LICENSES_BY_REPOSITORY = {
    "facebook/dinov2-base": "Apache-2.0",
    "facebook/dinov2-small": "Apache-2.0",
    "google/vit-base-patch16-224": "Apache-2.0",
    "timm/convnext_tiny.fb_in22k": "Apache-2.0",
    "timm/efficientnet_b0.ra_in1k": "Apache-2.0",
    "timm/mobilenetv2_100.ra_in1k": "Apache-2.0",
    "timm/mobilenetv3_small_100.lamb_in1k": "Apache-2.0",
    "timm/mobilenetv4_conv_small.e2400_r224_in1k": "Apache-2.0",
    "timm/resnet18.a1_in1k": "Apache-2.0",
    "timm/resnet50.a1_in1k": "Apache-2.0",
    "timm/vgg16.tv_in1k": "BSD-3-Clause",
    "timm/vgg19.tv_in1k": "BSD-3-Clause",
}
