"""The field numbers, types and defaults of Caffe's files, as of BVLC Caffe commit 9b89154.

An entry is a name followed by its members; indented lines continue it. A field is written as
`number:name:type`, followed by `[]` or `[packed]` if it is repeated, and by `=default` if its
default is not zero. Message names omit Caffe's suffix "Parameter".

`FORK_MESSAGES` adds messages and fields from forks of Caffe. Forks use the same numbers for
different fields, so these have none: they are read from text only. NVCaffe's `raw_data` of a blob
is the only field of a fork that is read from binary files.
"""

ENUMS = """
Phase TRAIN=0 TEST=1
Engine DEFAULT=0 CAFFE=1 CUDNN=2
DB LEVELDB=0 LMDB=1
EltwiseOp PROD=0 SUM=1 MAX=2
VarianceNorm FAN_IN=0 FAN_OUT=1 AVERAGE=2
Norm L1=1 L2=2
NormalizationMode FULL=0 VALID=1 BATCH_SIZE=2 NONE=3
NormRegion ACROSS_CHANNELS=0 WITHIN_CHANNEL=1
DimCheckMode STRICT=0 PERMISSIVE=1
PoolMethod MAX=0 AVE=1 STOCHASTIC=2
RoundMode CEIL=0 FLOOR=1
ReductionOp SUM=1 ASUM=2 SUMSQ=3 MEAN=4
SnapshotFormat HDF5=0 BINARYPROTO=1
BNMode LEARN=0 INFERENCE=1
CodeType CORNER=1 CENTER_SIZE=2 CORNER_SIZE=3
SolverMode CPU=0 GPU=1
SolverType SGD=0 NESTEROV=1 ADAGRAD=2 RMSPROP=3 ADADELTA=4 ADAM=5
LayerType NONE=0 ABSVAL=35 ACCURACY=1 ARGMAX=30 BNLL=2 CONCAT=3 CONTRASTIVE_LOSS=37 CONVOLUTION=4
  DATA=5 DECONVOLUTION=39 DROPOUT=6 DUMMY_DATA=32 EUCLIDEAN_LOSS=7 ELTWISE=25 EXP=38 FLATTEN=8
  HDF5_DATA=9 HDF5_OUTPUT=10 HINGE_LOSS=28 IM2COL=11 IMAGE_DATA=12 INFOGAIN_LOSS=13
  INNER_PRODUCT=14 LRN=15 MEMORY_DATA=29 MULTINOMIAL_LOGISTIC_LOSS=16 MVN=34 POOLING=17 POWER=26
  RELU=18 SIGMOID=19 SIGMOID_CROSS_ENTROPY_LOSS=27 SILENCE=36 SOFTMAX=20 SOFTMAX_LOSS=21 SPLIT=22
  SLICE=33 TANH=23 WINDOW_DATA=24 THRESHOLD=31
"""

MESSAGES = """
Accuracy 1:top_k:uint32=1 2:axis:int32=1 3:ignore_label:int32
ArgMax 1:out_max_val:bool 2:top_k:uint32=1 3:axis:int32
BatchNorm 1:use_global_stats:bool 2:moving_average_fraction:float=0.999 3:eps:float=1e-05
Bias 1:axis:int32=1 2:num_axes:int32=1 3:filler:Filler
BlobProto 1:num:int32 2:channels:int32 3:height:int32 4:width:int32 5:data:float[packed]
  6:diff:float[packed] 7:shape:BlobShape 8:double_data:double[packed] 9:double_diff:double[packed]
  10:raw_data_type:uint32 12:raw_data:bytes
BlobShape 1:dim:int64[packed]
Clip 1:min:float 2:max:float
Concat 1:concat_dim:uint32=1 2:axis:int32=1
ContrastiveLoss 1:margin:float=1 2:legacy_version:bool
Convolution 1:num_output:uint32 2:bias_term:bool=true 3:pad:uint32[] 4:kernel_size:uint32[]
  5:group:uint32=1 6:stride:uint32[] 7:weight_filler:Filler 8:bias_filler:Filler 9:pad_h:uint32
  10:pad_w:uint32 11:kernel_h:uint32 12:kernel_w:uint32 13:stride_h:uint32 14:stride_w:uint32
  15:engine:Engine 16:axis:int32=1 17:force_nd_im2col:bool 18:dilation:uint32[]
Crop 1:axis:int32=2 2:offset:uint32[]
Data 1:source:string 2:scale:float=1 3:mean_file:string 4:batch_size:uint32 5:crop_size:uint32
  6:mirror:bool 7:rand_skip:uint32 8:backend:DB=LEVELDB 9:force_encoded_color:bool
  10:prefetch:uint32=4
Datum 1:channels:int32 2:height:int32 3:width:int32 4:data:bytes 5:label:int32 6:float_data:float[]
  7:encoded:bool
Dropout 1:dropout_ratio:float=0.5
DummyData 1:data_filler:Filler[] 2:num:uint32[] 3:channels:uint32[] 4:height:uint32[]
  5:width:uint32[] 6:shape:BlobShape[]
Eltwise 1:operation:EltwiseOp=SUM 2:coeff:float[] 3:stable_prod_grad:bool=true
ELU 1:alpha:float=1
Embed 1:num_output:uint32 2:input_dim:uint32 3:bias_term:bool=true 4:weight_filler:Filler
  5:bias_filler:Filler
Exp 1:base:float=-1 2:scale:float=1 3:shift:float
Filler 1:type:string=constant 2:value:float 3:min:float 4:max:float=1 5:mean:float 6:std:float=1
  7:sparse:int32=-1 8:variance_norm:VarianceNorm=FAN_IN
Flatten 1:axis:int32=1 2:end_axis:int32=-1
HDF5Data 1:source:string 2:batch_size:uint32 3:shuffle:bool
HDF5Output 1:file_name:string
HingeLoss 1:norm:Norm=L1
ImageData 1:source:string 2:scale:float=1 3:mean_file:string 4:batch_size:uint32=1
  5:crop_size:uint32 6:mirror:bool 7:rand_skip:uint32 8:shuffle:bool 9:new_height:uint32
  10:new_width:uint32 11:is_color:bool=true 12:root_folder:string
InfogainLoss 1:source:string 2:axis:int32=1
InnerProduct 1:num_output:uint32 2:bias_term:bool=true 3:weight_filler:Filler 4:bias_filler:Filler
  5:axis:int32=1 6:transpose:bool
Input 1:shape:BlobShape[]
Layer 1:name:string 2:type:string 3:bottom:string[] 4:top:string[] 5:loss_weight:float[]
  6:param:ParamSpec[] 7:blobs:BlobProto[] 8:include:NetStateRule[] 9:exclude:NetStateRule[]
  10:phase:Phase 11:propagate_down:bool[] 100:transform_param:Transformation 101:loss_param:Loss
  102:accuracy_param:Accuracy 103:argmax_param:ArgMax 104:concat_param:Concat
  105:contrastive_loss_param:ContrastiveLoss 106:convolution_param:Convolution 107:data_param:Data
  108:dropout_param:Dropout 109:dummy_data_param:DummyData 110:eltwise_param:Eltwise
  111:exp_param:Exp 112:hdf5_data_param:HDF5Data 113:hdf5_output_param:HDF5Output
  114:hinge_loss_param:HingeLoss 115:image_data_param:ImageData
  116:infogain_loss_param:InfogainLoss 117:inner_product_param:InnerProduct 118:lrn_param:LRN
  119:memory_data_param:MemoryData 120:mvn_param:MVN 121:pooling_param:Pooling
  122:power_param:Power 123:relu_param:ReLU 124:sigmoid_param:Sigmoid 125:softmax_param:Softmax
  126:slice_param:Slice 127:tanh_param:TanH 128:threshold_param:Threshold
  129:window_data_param:WindowData 130:python_param:Python 131:prelu_param:PReLU 132:spp_param:SPP
  133:reshape_param:Reshape 134:log_param:Log 135:flatten_param:Flatten
  136:reduction_param:Reduction 137:embed_param:Embed 138:tile_param:Tile
  139:batch_norm_param:BatchNorm 140:elu_param:ELU 141:bias_param:Bias 142:scale_param:Scale
  143:input_param:Input 144:crop_param:Crop 145:parameter_param:Parameter
  146:recurrent_param:Recurrent 147:swish_param:Swish 148:clip_param:Clip
Log 1:base:float=-1 2:scale:float=1 3:shift:float
Loss 1:ignore_label:int32 2:normalize:bool 3:normalization:NormalizationMode=VALID
LRN 1:local_size:uint32=5 2:alpha:float=1 3:beta:float=0.75
  4:norm_region:NormRegion=ACROSS_CHANNELS 5:k:float=1 6:engine:Engine
MemoryData 1:batch_size:uint32 2:channels:uint32 3:height:uint32 4:width:uint32
MVN 1:normalize_variance:bool=true 2:across_channels:bool 3:eps:float=1e-09
Net 1:name:string 2:layers:V1Layer[] 3:input:string[] 4:input_dim:int32[] 5:force_backward:bool
  6:state:NetState 7:debug_info:bool 8:input_shape:BlobShape[] 100:layer:Layer[]
NetState 1:phase:Phase=TEST 2:level:int32 3:stage:string[]
NetStateRule 1:phase:Phase 2:min_level:int32 3:max_level:int32 4:stage:string[]
  5:not_stage:string[]
Parameter 1:shape:BlobShape
ParamSpec 1:name:string 2:share_mode:DimCheckMode 3:lr_mult:float=1 4:decay_mult:float=1
Pooling 1:pool:PoolMethod=MAX 2:kernel_size:uint32 3:stride:uint32=1 4:pad:uint32 5:kernel_h:uint32
  6:kernel_w:uint32 7:stride_h:uint32 8:stride_w:uint32 9:pad_h:uint32 10:pad_w:uint32
  11:engine:Engine 12:global_pooling:bool 13:round_mode:RoundMode=CEIL
Power 1:power:float=1 2:scale:float=1 3:shift:float
PReLU 1:filler:Filler 2:channel_shared:bool
Python 1:module:string 2:layer:string 3:param_str:string 4:share_in_parallel:bool
Recurrent 1:num_output:uint32 2:weight_filler:Filler 3:bias_filler:Filler 4:debug_info:bool
  5:expose_hidden:bool
Reduction 1:operation:ReductionOp=SUM 2:axis:int32 3:coeff:float=1
ReLU 1:negative_slope:float 2:engine:Engine
Reshape 1:shape:BlobShape 2:axis:int32 3:num_axes:int32=-1
Scale 1:axis:int32=1 2:num_axes:int32=1 3:filler:Filler 4:bias_term:bool 5:bias_filler:Filler
Sigmoid 1:engine:Engine
Slice 1:slice_dim:uint32=1 2:slice_point:uint32[] 3:axis:int32=1
Softmax 1:engine:Engine 2:axis:int32=1
Solver 1:train_net:string 2:test_net:string[] 3:test_iter:int32[] 4:test_interval:int32
  5:base_lr:float 6:display:int32 7:max_iter:int32 8:lr_policy:string 9:gamma:float 10:power:float
  11:momentum:float 12:weight_decay:float 13:stepsize:int32 14:snapshot:int32
  15:snapshot_prefix:string 16:snapshot_diff:bool 17:solver_mode:SolverMode=GPU 18:device_id:int32
  19:test_compute_loss:bool 20:random_seed:int64=-1 21:train_net_param:Net 22:test_net_param:Net[]
  23:debug_info:bool 24:net:string 25:net_param:Net 26:train_state:NetState
  27:test_state:NetState[] 28:snapshot_after_train:bool=true 29:regularization_type:string=L2
  30:solver_type:SolverType=SGD 31:delta:float=1e-08 32:test_initialization:bool=true
  33:average_loss:int32=1 34:stepvalue:int32[] 35:clip_gradients:float=-1 36:iter_size:int32=1
  37:snapshot_format:SnapshotFormat=BINARYPROTO 38:rms_decay:float=0.99 39:momentum2:float=0.999
  40:type:string=SGD 41:layer_wise_reduce:bool=true 42:weights:string[]
SolverState 1:iter:int32 2:learned_net:string 3:history:BlobProto[] 4:current_step:int32
SPP 1:pyramid_height:uint32 2:pool:PoolMethod=MAX 6:engine:Engine
Swish 1:beta:float=1
TanH 1:engine:Engine
Threshold 1:threshold:float
Tile 1:axis:int32=1 2:tiles:int32
Transformation 1:scale:float=1 2:mirror:bool 3:crop_size:uint32 4:mean_file:string
  5:mean_value:float[] 6:force_color:bool 7:force_gray:bool
V0Layer 1:name:string 2:type:string
V1Layer 1:layer:V0Layer 2:bottom:string[] 3:top:string[] 4:name:string 5:type:LayerType
  6:blobs:BlobProto[] 7:blobs_lr:float[] 8:weight_decay:float[] 9:concat_param:Concat
  10:convolution_param:Convolution 11:data_param:Data 12:dropout_param:Dropout
  13:hdf5_data_param:HDF5Data 14:hdf5_output_param:HDF5Output 15:image_data_param:ImageData
  16:infogain_loss_param:InfogainLoss 17:inner_product_param:InnerProduct 18:lrn_param:LRN
  19:pooling_param:Pooling 20:window_data_param:WindowData 21:power_param:Power
  22:memory_data_param:MemoryData 23:argmax_param:ArgMax 24:eltwise_param:Eltwise
  25:threshold_param:Threshold 26:dummy_data_param:DummyData 27:accuracy_param:Accuracy
  29:hinge_loss_param:HingeLoss 30:relu_param:ReLU 31:slice_param:Slice 32:include:NetStateRule[]
  33:exclude:NetStateRule[] 34:mvn_param:MVN 35:loss_weight:float[]
  36:transform_param:Transformation 37:tanh_param:TanH 38:sigmoid_param:Sigmoid
  39:softmax_param:Softmax 40:contrastive_loss_param:ContrastiveLoss 41:exp_param:Exp
  42:loss_param:Loss 1001:param:string[] 1002:blob_share_mode:DimCheckMode[]
WindowData 1:source:string 2:scale:float=1 3:mean_file:string 4:batch_size:uint32
  5:crop_size:uint32 6:mirror:bool 7:fg_threshold:float=0.5 8:bg_threshold:float=0.5
  9:fg_fraction:float=0.25 10:context_pad:uint32 11:crop_mode:string=warp 12:cache_images:bool
  13:root_folder:string
"""

# Sources: weiliu89/caffe (SSD), rbgirshick/caffe-fast-rcnn, daijifeng001/caffe-rfcn,
# alexgkendall/caffe-segnet, hszhao/PSPNet, NVIDIA/caffe, and OpenCV's opencv-caffe.proto.
FORK_MESSAGES = """
BatchNorm scale_filler:Filler bias_filler:Filler scale_bias:bool engine:Engine
BN scale_filler:Filler shift_filler:Filler bn_mode:BNMode=LEARN slope_filler:Filler
  bias_filler:Filler momentum:float=0.9 eps:float=1e-05 frozen:bool engine:Engine
DetectionOutput num_classes:uint32 share_location:bool=true background_label_id:int32
  nms_param:NonMaximumSuppression save_output_param:SaveOutput code_type:CodeType=CORNER
  variance_encoded_in_target:bool keep_top_k:int32=-1 confidence_threshold:float visualize:bool
  visualize_threshold:float save_file:string normalized_bbox:bool=true clip:bool
Dropout scale_train:bool=true
Interp height:int32 width:int32 zoom_factor:int32=1 shrink_factor:int32=1 pad_beg:int32
  pad_end:int32
Layer bn_param:BN detection_output_param:DetectionOutput interp_param:Interp norm_param:Normalize
  permute_param:Permute prior_box_param:PriorBox proposal_param:Proposal
  psroi_pooling_param:PSROIPooling roi_pooling_param:ROIPooling
  shuffle_channel_param:ShuffleChannel upsample_param:Upsample
NonMaximumSuppression nms_threshold:float=0.3 top_k:int32=-1 eta:float=1
Normalize across_spatial:bool=true scale_filler:Filler channel_shared:bool=true eps:float=1e-10
Permute order:uint32[]
Pooling ceil_mode:bool=true
PriorBox min_size:float[] max_size:float[] aspect_ratio:float[] flip:bool=true clip:bool
  variance:float[] img_size:uint32 img_h:uint32 img_w:uint32 step:float step_h:float step_w:float
  offset:float=0.5 offset_h:float[] offset_w:float[] width:float[] height:float[]
Proposal feat_stride:uint32=16 base_size:uint32=16 min_size:uint32=16 ratio:float[] scale:float[]
  pre_nms_topn:uint32=6000 post_nms_topn:uint32=300 nms_thresh:float=0.7
PSROIPooling spatial_scale:float output_dim:int32 group_size:int32
ROIPooling pooled_h:uint32 pooled_w:uint32 spatial_scale:float=1
SaveOutput output_directory:string output_name_prefix:string output_format:string
  label_map_file:string name_size_file:string num_test_image:uint32
ShuffleChannel group:uint32=1
Upsample scale:uint32=2 scale_h:uint32 scale_w:uint32 pad_out_h:bool pad_out_w:bool
  upsample_h:uint32 upsample_w:uint32
V1Layer fork_type:string
"""
