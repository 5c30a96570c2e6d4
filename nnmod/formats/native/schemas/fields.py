"""Groups of fields that several schemas share."""

VOLUME_WINDOW = "kT kW kH dT dW dH padT padW padH"
WINDOW = "kW kH dW dH padW padH"
CHANNELS = "nInputPlane nOutputPlane groups"
AFFINE = "weight gradWeight bias gradBias"
