include "dialect/attn/AttnBase.td"
include "dialect/attn/AttentionOps.td"
include "dialect/attn/ScalarOps.td"
include "dialect/attn/TransformOps.td"
