/* The cases. Sizes go below, at and above the tiles and thresholds that kernels are likely to have.
 */
#include "table.h"

/* clang-format off */
#define FLOATS " dtype={bf16|f16|f32}"
#define HALVES " dtype={bf16|bf16|f16}"
#define INTS " int={i32|i64}"
#define ODD_LAYOUT " {|pad={1|3|8}} {|shift=1}"
#define ALIGNED_LAYOUT " {||pad={8|64}} {|||shift=8}"

#define SCORES " score={softmax|softmax|sigmoid|sqrt_softplus} renormalize={0|1} {|scale=2.5}"
#define GROUPS " {E=8 K=2 groups=4 keep_groups=2|E=60 K=4 groups=5 keep_groups=2" \
               "|E=160 K=6 groups=8 keep_groups=3|E=256 K=8 groups=8 keep_groups=4" \
               "|E=384 K=8 groups=3 keep_groups=1|E=128 K=6 groups=64 keep_groups=7}" \
               " group_score={max|top2}"
#define FEW_EXPERTS " {E=3 K=2|E=8 K=2|E=31 K=4|E=32 K=4|E=33 K=5|E=60 K=6|E=64 K=8|E=65 K=3" \
                    "|E=128 K=8|E=129 K=9|E=160 K=6|E=256 K=8}"
#define MANY_EXPERTS " {E=257 K=16|E=384 K=17|E=512 K=10|E=513 K=22|E=896 K=16|E=1024 K=32" \
                     "|E=1025 K=2|E=2305 K=33|E=40 K=33|E=32 K=32}"
#define SLOTS " {||unrouted=30|repeats=1|routing=skewed|routing=hot|L=2}"
#define ROWS " {||align=8|align=128|capacity=5}"
#define KEPT INTS " keep_unrouted=1 +offsets_copy -slot_of_row -token_of_row unrouted=10 {|L=2}"
#define FROM_WEIGHTS " -logits +weights renormalize=1 {|scale=2.5}"
#define GRADIENTS " {" SCORES " {|repeats=1}|" SCORES "|" FROM_WEIGHTS "} {|+add} {|wide=1} {|unrouted=30}"

#define FUNCTIONS " activation={silu|silu|gelu|gelu_tanh|relu|relu2}"
#define GATED " gate_layout={concatenated|interleaved} {" FUNCTIONS " {||limit=1|beta=0.5}|" \
              FUNCTIONS "|alpha=1.702 beta=1 limit=1.5|}"
#define ACTIVATIONS " {" GATED "|" GATED "|gate_layout=none" FUNCTIONS "}"
#define LAYOUTS " transposed={0|1}"
#define BIASES " {||+b1|+b2|+b1 +b2}"
#define SUMS " {||wide=1|accumulate=1|wide=1 accumulate=1}"

/* Each product with all of its options. */
#define MATMUL "matmul" LAYOUTS " {+|-}index {|+bias} {||wide=1} {|skip_unowned=1}"
#define WGRAD "matmul_wgrad" LAYOUTS " {+|-}x_index {|+g_index} {||+dbias|+dbias +scale}" SUMS
#define MATMUL_ACT "matmul_act" LAYOUTS " {+|+|-}index {|+bias} {|-h}" ACTIVATIONS
#define MATMUL_ACT_GRAD "matmul_act_grad" LAYOUTS " {+|+|-}index" \
                        " {|||-scale|-scaled_a|-dscale|-scale -scaled_a -dscale}" ACTIVATIONS
#define STREAMED "{matmul {|skip_unowned=1}|matmul_act {|-h}" FUNCTIONS "}" LAYOUTS " {+|-}index {|+bias}"
#define PRODUCT "{" MATMUL "|" WGRAD "|" MATMUL_ACT "|" MATMUL_ACT_GRAD "}"
#define EXPERTS "experts" LAYOUTS INTS BIASES ACTIVATIONS
#define EXPERTS_GRAD "experts_grad" LAYOUTS BIASES ACTIVATIONS SUMS
#define LAYER "layer" LAYOUTS INTS BIASES ACTIVATIONS SCORES " {||+router_bias|+bias}"
#define LAYER_GRAD "layer_grad" LAYOUTS INTS BIASES ACTIVATIONS SCORES SUMS \
                   " {|+drouter_bias} {|+dlogits}"
#define INFERENCE " -h -maps -logits -ids -weights"
#define INFERENCES " {" INFERENCE "|" INFERENCE " +logits +counts|-h -maps|-h}"

#define ODD_WIDTHS " H={1|5|8|33|64|72} I={1|7|8|24|40|96}"
#define TILE_WIDTHS " {H=8 I=8|H=64 I=64|H=72 I=136|H=128 I=128|H=136 I=72|H=264 I=56|H=56 I=264" \
                    "|H=256 I=120|H=120 I=256}"
#define WIDE_WIDTHS " {H=360 I=264|H=704 I=72|H=64 I=704|H=512 I=256|H=248 I=360|H=136 I=520" \
                    "|H=256 I=512|H=1032 I=128}"
#define TILE_GROUPS " {counts=0,1,63,64,65|counts=127,0,128,129|counts=255,1,0,257" \
                    "|counts=256,3,17|counts=600,0,9|counts=0,0,8,0|counts=3,0,130,1" \
                    "|counts=16,15,33,48,97,0} K={1|2} {||T=330|lead=2|align=8}"
#define DECODE " T={1|2|7|8|16|33|64|200}"
#define MODELS " {H=64 I=64 E=8 K=2|H=136 I=72 E=16 K=4|H=256 I=128 E=8 K=2|H=264 I=40 E=32 K=8" \
               "|H=128 I=264 E=5 K=3|H=512 I=64 E=12 K=6|H=64 I=32 E=128 K=8|H=72 I=8 E=160 K=10}"
#define FUSED_DECODE HALVES LAYOUTS INTS BIASES ACTIVATIONS " -h -maps {|+counts}" ALIGNED_LAYOUT
#define DECODE_WIDTHS " {H=8 I=8|H=24 I=8|H=8 I=24|H=24 I=24|H=72 I=280|H=2120 I=8|H=4232 I=24}"

const family small_families[] = {
    {24, "route" FLOATS INTS " T={1|5|33}" FEW_EXPERTS SCORES " {||+bias}" ODD_LAYOUT},
    {10, "route" FLOATS " T={1|9}" MANY_EXPERTS SCORES " {||+bias}"},
    {12, "route" FLOATS " T=9" GROUPS SCORES " {|+bias}"},
    {12, "route" FLOATS " T=17" FEW_EXPERTS SCORES " values={ties|wild}"},
    {3, "route T=7 {E=1|E=2|E=65} K=1" SCORES},
    /* Teams of a block and of a cluster, and rows that blocks take in parts. */
    {10, "route" FLOATS " T=2 {E=1700 K=3|E=9001 K=20|E=500 K=130|E=2400 K=6 groups=3 keep_groups=2"
         "|E=9000 K=9 groups=40 keep_groups=7 group_score=top2}" SCORES
         " {||+bias|values=ties|values=wild|replay=1 unrouted=20}"},
    /* Candidates that are ranked in buckets: by a warp, part of one, a block and a cluster. */
    {16, "route" FLOATS " {T=3 E=300 K=60|T=200 E=300 K=45|T=2 E=1300 K=600|T=2 E=9001 K=130}" SCORES
         " {||+bias|values=ties|values=wild}"},
    {8, "route_grad" FLOATS " T=2 {E=9001 K=3|E=20000 K=140}" GRADIENTS ODD_LAYOUT},
    {6, "route replay=1" FLOATS INTS " T=9" FEW_EXPERTS SCORES
         " {unrouted=30|repeats=1|bad=index}"},
    {18, "route_grad" FLOATS INTS " T={1|5|33} {" FEW_EXPERTS "|" MANY_EXPERTS "}" SCORES
         " {|+add} {|wide=1} {||unrouted=30|repeats=1|bad=index}" ODD_LAYOUT},
    {24, "plan" INTS " T={1|7|70|300}" FEW_EXPERTS SLOTS ROWS " {||ragged=1} {|shift=1}"
         " {||-counts|-slot_of_row|-token_of_row}"},
    {6, "plan" INTS " T={1|40}" MANY_EXPERTS " {|+expert_map}"},
    {6, "plan" INTS " T=50 E={1|9} K=3 {bad=index|bad=index L=1|ragged=1 bad=order}"},
    {10, "plan_chunks" INTS " T={1|21|700} E={1|7|300} {|unrouted=20|routing=skewed}"},
    {6, "plan_chunks" INTS " T=40 E={7|1600} bad={index|order}"},
    {4, "plan_chunks" INTS " T={21|4000} E={600|1600} {|unrouted=20|routing=hot}"},
    {12, "plan" INTS " T={1|70|2500} E={513|1100|20000} K=3" SLOTS ROWS " {||ragged=1}"},
    {4, "plan T=4200 E={1100|20000} K=3" SLOTS ROWS},
    {2, "plan T=300 E={600|1100} K=2" KEPT},
    {2, "plan T=9000 E={9|60} K=3"},
    {10, "plan_sorted" INTS " T={0|1|7|300}" FEW_EXPERTS SLOTS ROWS " {||-slot_of_row|-token_of_row}"},
    {4, "plan_sorted" INTS " T={50|6100} E=9 K=3 bad={index|order}"},
    {4, "plan_sorted" INTS " T=6100 E={3|700} K=3" SLOTS ROWS},
    {4, "route +slot_numbers T={5|33} {E=128 K=8|E=33 K=5|E=256 K=8|E=40 K=33}"},
    {4, "route_grad T={1|33}" FROM_WEIGHTS " {" FEW_EXPERTS "|" MANY_EXPERTS "} {|+add} {|unrouted=30}"},
    {4, "{router_grad|layer_grad} dtype={bf16|f32} T=9 H=64 I=32 E=8" FROM_WEIGHTS " {|+dlogits}"},
    {6, "plan T={7|300}" FEW_EXPERTS KEPT},
    {2, "plan +offsets_copy" INTS " T=70 E=9 K=3 {|align=8}"},
    {6, "{gather|combine} +row_count" INTS " T=19 K=3 E=5 H={5|64|136}"},
    {20, "gather dtype={bf16|f16|f32|u8|i64} T={1|19} K={1|3} E=5 H={1|5|8|64|136} {|-row_of_slot}"
         SLOTS ROWS " {|||ragged=1}" ODD_LAYOUT},
    {12, "gather" FLOATS " T=19 K=3 E=5 H={1|5|64|136} +weights {+slot_of_row|+slot_of_row"
         " ragged=1|-row_of_slot|-row_of_slot -index}" SLOTS},
    {20, "combine" FLOATS " T={1|19} K={1|3|9} E=9 H={1|5|8|64|136} {||-weights}"
         " {||+add|+add in_place=1}" SLOTS ROWS " {||ragged=1}" ODD_LAYOUT},
    {12, "combine" FLOATS " {T=19 K=33|T=2 K=200} E=200 H={1|5|64|136} {||-weights}"
         " {||+add|+add in_place=1} {||unrouted=30} {|ragged=1}" ODD_LAYOUT},
    {6, "{gather|combine|combine_wgrad}" FLOATS " T=1100 K={1|2} E=5 H={3|13} {|ragged=1} {|pad=1}"},
    {3, "combine_wgrad" FLOATS " T=25 K={3|5} E=9 H={512|1160} {|unrouted=30}"},
    {14, "combine_wgrad" FLOATS " T={1|19} K={1|3|9} E=9 H={1|5|8|64|136}" SLOTS ROWS
         " {||ragged=1}" ODD_LAYOUT},
    {8, "{gather {|+weights -index -row_of_slot}|combine} +offsets" FLOATS " T=19 K=3 E=5 H={5|136}"
        " lead={0|2} unrouted=30"},
    {6, "{gather -row_of_slot|combine|combine_wgrad} T=19 H={5|64} bad=index"},
    {18, "act" FLOATS " T={1|13} I={1|7|8|96}" ACTIVATIONS " {|+offsets unrouted=30 lead=1}"
         " {||values=nan}" ODD_LAYOUT},
    {18, "act_grad" FLOATS " T={1|13} I={1|7|8|96}" ACTIVATIONS " {|+offsets unrouted=30 lead=1}"
         " {||-scale|-scaled_a|-dscale}" ODD_LAYOUT},
    {48, PRODUCT FLOATS ODD_WIDTHS ODD_LAYOUT " K=1 {counts=2,0,1|counts=0,8,0 T=11"
         "|counts=0,0,0 T=3|counts=3,0,70,1|counts=5,9 lead=2 align=4|T=21 -offsets}"},
    {32, PRODUCT HALVES " H={8|64|72} I={8|64|72}" ALIGNED_LAYOUT " K=1 {counts=1,0,66|counts=130,7"
         "|counts=9,20,3 T=40|T=21 -offsets}"},
    /* Rows that are whole vectors, but whose halves are not. */
    {3, "matmul_act transposed=1 {dtype=bf16 I=12|dtype=f16 I=4} H={8|72} K=1 counts=2,0,17"},
    {5, "{matmul_act|matmul_act_grad}" LAYOUTS " {dtype=bf16 I=12|dtype=f32 I=6} H=72 K=1 counts=2,17"},
    {6, "matmul" LAYOUTS FLOATS " H={9|67} I={9|66} K=1 counts=2,0,33 shift={1|3} {|values=nan}"},
    {3, "matmul_wgrad" LAYOUTS HALVES " H=67 I=33 K=1 counts=2,0,3 +x_index +g_index {|bad=index}"},
    {16, PRODUCT FLOATS " H={5|72} I=24 K=1 counts=9,20,3 {values=nan|bad=offsets|bad=order}"},
    {12, PRODUCT " dtype=f32 H={9|67|200} I={9|36|67} K=1 counts={2,0,33|70,17} {|shift=1} {|values=nan}"},
    {6, "{matmul|matmul_wgrad +g_index|matmul_act} dtype={bf16|f32} H=72 I=24 bad=index"},
    {3, "matmul_wgrad" FLOATS " -dw -x -x_index +dbias {|+scale} {|+g_index} I={7|72}" SUMS},
    /* Shallow products that the GEMM's teams activate. */
    {8, "matmul_act" HALVES LAYOUTS " {|-h} {|+bias} H={8|35|72} I={64|67|136} K=1 counts=2,0,140"},
    /* Streamed rows: every team, each count of boxes, and depths that end anywhere in a step. */
    {16, STREAMED HALVES " H={7|49|64|80|131|200} I={31|72|91|185} K=1 counts={191,0,150|5,130}"
         " {|shift=3|shift=8 pad=1} {||values=nan|lead=2 T=350|bad=index}"},
    /* Where only its left factor is unaligned, the GEMM shifts that. */
    {12, "{" MATMUL "|" MATMUL_ACT "|" MATMUL_ACT_GRAD "}" HALVES " transposed=1 H={9|67|131}"
         " I={8|72|136} K=1 counts={2,0,33|130,7} {|values=nan}"},
    {8, "matmul_wgrad {+|-}x_index" HALVES LAYOUTS SUMS " H={9|67|131} I={8|72} K=1"
        " counts={2,0,33|130,7} {|values=nan}"},
    /* Too many experts for its clusters to go through, with and without cuts. */
    {8, PRODUCT HALVES " H=24 I=16 K=1 T=300 E=100 {|unrouted=30 lead=2|bad=order}"},
    {2, "matmul_wgrad" SUMS " H=8 I=8 K=1 T=60000 E=100 {routing=hot|routing=skewed bad=order}"},
    /* Sums that blocks share, tables of runs, and f32 operands that are padded. */
    {4, "{act_grad|combine_wgrad} dtype={bf16|f32} T=2 K=1 {H=4099 I=4099|H=4104 I=4104}"},
    {6, WGRAD FLOATS " +dbias H=9 I=5 K=1 {T=4500 -offsets|counts=700,0,300|T=90 E=200}"},
    {2, "{matmul +index|matmul_wgrad +x_index +g_index} dtype=f32 T=400 K=8 E=8 H=131 I=395"},
    /* Tiles of two warpgroups, and a few long experts whose rows are cut. */
    {2, "matmul_wgrad" HALVES " {+|-}x_index T=250 K=1 E=140 H=131 I=72"},
    {3, WGRAD HALVES " H={8|9} I={8|24} K=1 counts={8000,300|0,8200|70,0,4000,1}"},
    /* Beside such an expert, one that goes straight to dw in each way. */
    {6, "matmul_wgrad +x_index" HALVES " H=8 I=8 K=1 counts=70,8200 {transposed=0|transposed=1"
        "|wide=1|wide=1 accumulate=1|accumulate=1|accumulate=1 H=9}"},
    /* Streamed gradients: experts that several shares have, shares of many experts, and rows that
     * end the tensor within a chunk. */
    {12, WGRAD HALVES " {H=150 I=33|H=136 I=56|H=67 I=130|H=3 I=2} K=2 {counts=300,0,33,130"
         "|T=150 E=40 routing=skewed} {||unrouted=30 lead=2|bad=order|bad=index|values=nan}"},
    {12, "router" FLOATS INTS " T={1|9|40} H={5|64|72}" FEW_EXPERTS SCORES
         " {|+router_bias|+bias|-x -router|L=2}"},
    {8, "router_grad" FLOATS INTS " T={1|9|40} H={5|64|72}" FEW_EXPERTS SCORES SUMS
        " {|+dlogits} {|+drouter_bias|-dx|-drouter}"},
    {20, EXPERTS FLOATS " T={1|9}" ODD_WIDTHS SLOTS
         " {|-h -maps|-ids|-ids align=4|ragged=1|-weights} {|" ODD_LAYOUT "}"},
    {16, EXPERTS_GRAD FLOATS " T={1|9}" ODD_WIDTHS SLOTS
         " {||align=4|ragged=1|-dx|-dweights|-dparams|-weights -dweights} {|" ODD_LAYOUT "}"},
    {6, "{" EXPERTS "|" EXPERTS_GRAD "}" FLOATS " grouped=1 T=20 H={5|64} I=24 {|unrouted=30}"},
    {8, EXPERTS HALVES " T={1|5} H=64 I=64 {|-h -maps} {|bad=index|values=nan}"},
    {2, "experts dtype={bf16|f32} T=19 H=64 I=24 ragged=1 bad=order"},
    {16, LAYER FLOATS " T={1|2|9} {" ODD_WIDTHS "|H=64 I=64} E={3|8} {|" INFERENCES "} {||L=2}"},
    {8, LAYER_GRAD FLOATS " T={1|9} {" ODD_WIDTHS "|H=64 I=64} E={3|8} {||L=2}"},
    {6, "{layer|layer" INFERENCE "|layer_grad} dtype={bf16|f32} T=9 H=64 I=32 E=8 values=nan"},
    {10, "{experts|layer}" FUSED_DECODE " {H=136 I=40|H=24 I=136} {T=1 E=8|T=3 E=5 L=3|T=20 E=4"
         "|T=70 E=3 routing=hot} K=2"},
    {2, "layer replay=1 T=9 H=64 I=32 E=8 renormalize=1 unrouted=20 {|-h -maps}"},
    {2, "layer" FUSED_DECODE " H=24 I=8 T=9 K=2 {E=200|E=64 groups=4 keep_groups=2} L=3"},
    {1, "matmul_wgrad T=9 K=1 E=1025 H=8 I=8"},
    {19, "{route|route_grad|plan|plan_chunks|gather|combine|combine_wgrad|matmul|matmul_wgrad|act"
         "|act_grad|matmul_act|matmul_act_grad|router|router_grad|experts|experts_grad|layer"
         "|layer_grad} T=0"},
    {0, NULL},
};

const family large_families[] = {
    /* More tiles than a GPU has processors, so that persistent blocks go round again. */
    {12, PRODUCT HALVES " {T=2400 K=2 E=150 H=72 I=136|T=1500 K=2 E=48 H=40 I=776"
         "|T=6000 K=8 E=9 H=64 I=16} {|routing=skewed}"},
    {4, "{" LAYER "|" LAYER_GRAD "}" HALVES " T=4200 H=64 I=32 {E=160 K=4|E=8 K=5}"},
    {4, "{matmul|matmul_wgrad}" HALVES LAYOUTS " H={2056|4096} I=64 K=1 counts=70,0,200"},
    {32, PRODUCT HALVES WIDE_WIDTHS TILE_GROUPS},
    {36, MATMUL HALVES TILE_WIDTHS TILE_GROUPS ALIGNED_LAYOUT},
    {36, WGRAD HALVES TILE_WIDTHS TILE_GROUPS ALIGNED_LAYOUT},
    {45, MATMUL_ACT HALVES TILE_WIDTHS TILE_GROUPS ALIGNED_LAYOUT},
    {45, MATMUL_ACT_GRAD HALVES TILE_WIDTHS TILE_GROUPS ALIGNED_LAYOUT},
    {16, PRODUCT HALVES TILE_WIDTHS " K=1 counts={70,1,130,60|129,65,200} T=420"
         " {values=nan|values=nan|bad=offsets|bad=order}"},
    {12, PRODUCT " dtype={f32|f32|bf16} {H=133 I=67|H=64 I=260|H=260 I=128}" TILE_GROUPS},
    /* Rows that do not start on a vector; then every shape of f32 tile, and depths that are cut. */
    {32, PRODUCT HALVES " {H=133 I=67|H=65 I=131|H=258 I=64|H=72 I=263|H=7 I=140}" ODD_LAYOUT
         TILE_GROUPS " {|||values=nan}"},
    {24, "{" MATMUL "|" WGRAD "} dtype=f32 H={12|36|64|132} I={6|20|33|100} {||shift=1}" TILE_GROUPS},
    {32, PRODUCT " dtype=f32 T=3000 K=4 E=270 routing=skewed H={12|21} I={16|30|44|64|78|92|128}"},
    {16, WGRAD " dtype=f32 T=300 K=2 E=300 H={16|30|44|64|78|92|128} I={16|30|44|64|78|92|128}"},
    {12, "{" MATMUL_ACT "|" MATMUL_ACT_GRAD "} dtype=f32 H={520|1027} I={7|72|150} K=1"
         " {counts=3,0,40|counts=5,9 lead=2 T=20} {|shift=1} {||values=nan}"},
    /* Unaligned f32 operands that are read often enough to be padded. */
    {8, PRODUCT " dtype=f32 T=700 K=8 E=8 {H=131 I=395|H=259 I=125}"},
    /* Offsets that a warp walks in several turns, and that need tables; then long sums. */
    {8, PRODUCT FLOATS " H=16 I=8 T=90 K=2 E={31|62|190|191|1030} {||bad=offsets|bad=order}"},
    {4, WGRAD " dtype=f32 K=1 {T=9000 E=3 H=9 I=5|T=3000 E=2 H=260 I=264} routing=skewed"},
    /* A bias's gradient from no rows, with and without tables of runs. */
    {9, "matmul_wgrad -dw +dbias +offsets" FLOATS " T=0 K=1 E={3|300|9000} H=24 I=24"
        " {|accumulate=1|bad=offsets}"},
    {6, WGRAD FLOATS " H={7|72} I={9|40} K=1 counts={4300,0,2100|600,2} {|shift=1}"},
    {12, MATMUL FLOATS " H={520|1027} I={7|72} K=1 {counts=3,0,40|counts=5,9 lead=2 T=20|T=1 -offsets}"
         " {|shift=1}"},
    {12, "{" MATMUL "|" WGRAD "}" HALVES " -offsets K=1 {T=1|T=130|T=700|T=5000 H=72 I=40}"
         " H={64|264} I={8|60|128}"},
    {16, "{" EXPERTS "|" EXPERTS_GRAD "}" HALVES TILE_WIDTHS
         " {counts=0,1,63,64,65|counts=127,0,128,129|counts=255,1,0,257|T=200 E=5 unrouted=30"
         "|T=150 E=6 L=3|T=150 ragged=1} K=2"},
    {4, "{" EXPERTS "|" EXPERTS_GRAD "}" HALVES " {H=768 I=256|H=360 I=360} counts=130,0,20 K=2"},
    {24, EXPERTS HALVES DECODE MODELS " {-h -maps|-h -maps|-h|}" SLOTS},
    {48, LAYER HALVES DECODE MODELS INFERENCES " {||||L=3|routing=hot}"},
    {16, "layer" HALVES DECODE MODELS " renormalize={0|1}" INFERENCE},
    {6, "layer" HALVES " T={1|3|16} {H=2048 I=96 E=16 K=8|H=720 I=360 E=8 K=4|H=128 I=1544 E=4 K=2}"
        " {|transposed=1 gate_layout=interleaved +b1 +b2}" INFERENCE},
    {6, "layer" HALVES " T={1|8|40} H=64 I=16" GROUPS
        " score=sigmoid +bias renormalize=1" INFERENCES},
    /* Few tokens with many slots: crowded experts, and slots that go nowhere. */
    {28, "experts" FUSED_DECODE DECODE_WIDTHS " {counts=33,0,65,1,64 K=16|counts=0,512 K=32"
         "|counts=32,31,97 K=11 T=16|T=16 K=32 E=40|T=15 K=9 E=3 L=2|T=1 K=33 E=2|T=3 K=1 E=1}"
         " {|||unrouted=30|unrouted=100|bad=index|values=nan} {||-weights}"},
    {21, "layer" FUSED_DECODE DECODE_WIDTHS SCORES " {T=16 E=40 K=32|T=9 E=32 K=32 L=5"
         "|T=16 E=8 K=3 +expert_map|T=1 E=1 K=1|T=13" GROUPS "} {|+router_bias|+bias}"},
    {9, "layer replay=1" FUSED_DECODE DECODE_WIDTHS SCORES " {counts=40,0,3,2 K=3"
        "|T=16 E=33 K=32 repeats=1|T=5 E=8 K=4 L=3} {|unrouted=30|bad=index}"},
    {8, "{experts|layer}" FUSED_DECODE DECODE_WIDTHS " T={17|32} {E=2 K=2|E=20 K=16 L=9}"},
    /* Each of wgmma's widths and then several passes, the most slots, and the most local experts. */
    {18, "experts" FUSED_DECODE " {H=136 I=40|H=24 I=264|H=520 I=8} {counts=8,9,16,17,32,33,64 K=3"
         "|counts=65,0,129,200,0,1,0 K=2|T=256 E=33 K=8|T=64 E=1024 K=32"
         "|T=257 E=2 K=1|T=2 E=1025 K=2}"},
    {16, "layer" FUSED_DECODE " {H=136 I=40|H=1160 I=8}" SCORES " {T=8 E=33 K=8|T=9 E=300 K=3"
         "|T=130 E=5 K=2 routing=hot|T=130 E=3 K=2|T=256 E=70 K=8 routing=skewed"
         "|T=8 E=4096 K=2 L=7|T=1 E=4097 K=2 L=7|T=250" GROUPS "} {|-ids -weights -logits}"},
    /* More tickets than blocks, in tiles whose width is no multiple of 8. */
    {6, "layer" FUSED_DECODE " {T=1 H=264 I=1440 E=6 K=4|T=2 H=2880 I=136 E=4 K=2}"},
    {4, "layer" FUSED_DECODE " H={8|1032} I=8 {T=16 E=2048|T=2 E=1025} K=4 L=300"},
    /* Dense products whose long k is cut into runs, of which the last may be short. */
    {12, "matmul -offsets -index wide=1" HALVES LAYOUTS " {|+bias} T={1|130|300} H={776|3080}"
         " I={8|62|136}" ALIGNED_LAYOUT},
    {12, "matmul_wgrad -offsets" HALVES LAYOUTS SUMS " {+x_index|-x_index|-x_index +g_index}"
         " T={770|3080} {H=8 I=136|H=264 I=24|H=72 I=72}" ALIGNED_LAYOUT},
    /* Fused products whose depth is cut; blocks that take several tiles, of one to three steps; and
     * more experts than a block goes through by itself. */
    {10, "{" MATMUL_ACT "|" MATMUL_ACT_GRAD "}" HALVES " H={520|1027} I={7|72|136} K=1"
         " {counts=3,0,40|counts=5,9 lead=2 T=20|counts=130,1}"},
    {6, "{" MATMUL "|" MATMUL_ACT "|" MATMUL_ACT_GRAD "} H=1032 I=24 K=1 T=120 E=100 routing=hot"},
    {8, PRODUCT HALVES " T=900 K=1 E=600 {H=24 I=600|H=9 I=531} {|values=nan}"},
    {2, "matmul" LAYOUTS " T=900 K=1 E=600 I=600 H={67|136}"},
    {8, PRODUCT FLOATS " T=50 E=1100 H={8|13} I=8 {|bad=offsets}"},
    /* Tall tiles that a cluster shares or not; unaligned operands that tiles read often enough to be
     * padded; and gradients of a few long experts. */
    {12, PRODUCT HALVES " K=1 {T=9000 E=2 H=131 I=264|T=1400 E=1 H=1027 I=264} {|values=nan}"},
    {4, "matmul_wgrad" HALVES " {+|-}x_index K=1 T=9000 E={2|12} H=131 I=72"},
    {4, "{matmul +index|matmul_wgrad +x_index}" LAYOUTS " T=600 K=32 E=32 H=601 I=8"},
    {10, WGRAD HALVES " H={8|264} I={24|72} K=1 counts={13000,0,3400,1|70,8200} {||lead=2|bad=order}"},
    {12, WGRAD FLOATS " {T=35000 K=8 E=45 H=8 I=8|T=9000 K=8 E=200 H={40|67} I={24|35}"
         "|T=9000 K=2 E=28 H={136|131} I=264} routing=skewed {||unrouted=30 lead=2|bad=order}"},
    {2, "experts_grad" HALVES " H=8 I=8 K=1 counts=70,8200 {|accumulate=1}"},
    /* Many experts of few rows, with several wide tiles side by side, an odd or an even number. */
    {18, "{" MATMUL "|" MATMUL_ACT "|" MATMUL_ACT_GRAD "}" HALVES " E=40 K=2"
         " {T=60 H=520 I=520|T=200 H=16 I=1000|T=900 H=8 I=712 routing=skewed}"
         " {||unrouted=30 lead=2|values=nan}"},
    /* Tokens that outgrow L2, which the GEMM takes in passes. */
    {4, "{matmul|matmul_act|matmul_act_grad} +index" HALVES " T=6200 H={2048|2051} I=8 K=2"
        " {E=5|E=3 routing=skewed|E=4 unrouted=30 lead=2}"},
    {3, "matmul_wgrad +x_index T=6200 H={2048|2051} I=8 K=2 {E=5|E=60 routing=skewed|E=100}"},
    /* The combine of dx, which may share a kernel with the gradient of w1. */
    {14, "experts_grad" HALVES LAYOUTS SUMS ALIGNED_LAYOUT " I=8 {T=1 H=8|T=37 H=24|T=90 H=264"
         "|T=9000 H=40} {E=5 K=2|E=20 K=9|E=3 K=1}"
         " {ragged=1|ragged=1 unrouted=30|unrouted=30|L=2}"},
    {16, LAYER HALVES DECODE MODELS},
    {16, LAYER_GRAD HALVES DECODE MODELS},
    {6, "{layer|layer" INFERENCE "|layer_grad}" HALVES " T={16|200} H=136 I=72 E=8 values=nan"},
    {24, "route" FLOATS INTS " T={130|1025}" FEW_EXPERTS SCORES
         " {||+bias|values=ties|values=wild}"},
    {10, "route" FLOATS " T=130" MANY_EXPERTS SCORES " {|values=ties|values=wild}"},
    {6, "route" FLOATS " T=300" GROUPS SCORES " {+bias|values=ties}"},
    {8, "{route|route_grad} dtype={f32|bf16} {T=70000 E=8 K=2|T=9000 E=128 K=8|T=4500 E=256 K=8"
        "|T=2100 E=512 K=10} renormalize={0|1}"},
    {36, "plan" INTS " T={16|128|129|512|513|1024|2049|4096|8200}"
         " {" FEW_EXPERTS "|" MANY_EXPERTS "}" SLOTS ROWS " {|||ragged=1}"},
    {4, "plan {T=70000 E=8 K=2|T=32768 E=128 K=8|T=65536 E=1 K=1|T=3000 E=65536 K=2} {|align=128}"},
    /* Blocks of several tiles, a table that is summed apart, and windows of the experts. */
    {4, "plan T=130000 K=9 {E=20|E=100 align=3|E=700|E=3000}" INTS SLOTS},
    {6, "plan" INTS " T=20000 K=2 E={700|1100|40000}" SLOTS " {|align=3|capacity=5} {||ragged=1}"},
    {6, "plan T={4096|20000} {E=128 K=8|E=512 K=10|E=65536 K=2}" KEPT},
    {1, "plan_chunks T=70000 E=65536"},
    {3, "plan_sorted T=9000 E=128 K=8 {|align=128|capacity=500}"},
    {3, "plan_sorted" INTS " T=100000 E={8|300|9000} K=8 {|align=128|capacity=500} {|unrouted=30}"},
    {2, "plan_sorted T=100000 E=9 K=8 bad={index|order}"},
    {2, "{gather|combine} +row_count T=1100 H=2048 E=8 K=2"},
    {3, "combine_wgrad" FLOATS " T=600 H={512|1160} E=9 K={2|5} {|unrouted=30}"},
    {2, "gather T={24600 H=515|50000 H=264} E=8 K=2 {|align=128}"},
    {4, "plan_chunks" INTS " T={5000|70000} E={2|1025|5000|20000} {|unrouted=10}"},
    {24, "router" HALVES INTS " T={1|16|17|64|129|600} H={64|264} {" FEW_EXPERTS "|" FEW_EXPERTS "|"
         MANY_EXPERTS "|" GROUPS "}" SCORES " {||+router_bias|+bias|-x -router|L=2}"},
    {36, "router -x -router" FLOATS INTS " T={17|33|65|128|255|257|1024} {" FEW_EXPERTS "|"
         MANY_EXPERTS "|" GROUPS "}" SCORES " {|||+bias|values=ties|values=wild|L=2}"},
    {2, "router T=9000 H=64 {E=128 K=8|E=8 K=2} renormalize=1"},
    {8, "router_grad" HALVES " T={64|129|2100} H={64|264}" FEW_EXPERTS SCORES SUMS " {|+dlogits}"},
    {36, "{gather {|-row_of_slot|+weights +slot_of_row}|combine {|-weights|+add}|combine_wgrad}"
         FLOATS " {T=70 H=704|T=33 H=2048|T=9 H=7168|T=40 H=1027|T=1100 H=64|T=300 H=264}"
         " {E=8 K=2|E=16 K=8|E=40 K=3}" SLOTS " {||align=8|capacity=20|ragged=1}"},
    {6, "{gather|combine|combine_wgrad} {T=70000 H=8 K=1|T=20 H=136 E=40 K=33}"},
    {9, "{gather|combine|combine_wgrad}" FLOATS " {T=70000 H=13 K=1|T=3000 H=4 K=40|T=60 H=589 K=64}"
        " E=70 {|ragged=1}"},
    {12, "{act|act_grad}" FLOATS " {T=20 I=704|T=5 I=4104|T=35000 I=8|T=60 I=361}" ACTIVATIONS},
    /* Rows that are cut into parts, and patches of several batches. */
    {18, "{act +offsets|act_grad +offsets|combine_wgrad|gather|combine}" FLOATS
         " T=3 {H=4099 I=4099|H=16392 I=16392} {|unrouted=30}"},
    {5, "{act|act_grad|combine_wgrad|gather|combine} T=2200 K=8 E=16 H=515 I=259"},
    {8, "gather" FLOATS " {T=2100 H=1032|T=2100 H=1027|T=8200 H=264} E=8 K=2"
        " {|align=128 unrouted=30|+weights +slot_of_row|ragged=1}"},
    {8, "gather dtype={u8|bf16|f32} T=19 H={255|256|263|264|279} shift={0|1|3} {|pad=1}"},
    /* Gradients whose experts are cut only where they are longer than the mean. */
    {6, "matmul_wgrad" FLOATS " {T=16000 E=400 K=8|T=9000 E=140 K=2} H=88 I=32" SUMS
        " {|routing=skewed|routing=hot}"},
    /* Cuts of tokens that outgrow L2, which go in their order; and cuts that need no schedule. */
    {3, "matmul_wgrad +x_index T=50000 H=256 I=8 K=2 {E=40|E=40 routing=skewed|E=60 bad=order}"},
    {8, "matmul_wgrad {+|-}x_index" LAYOUTS SUMS " H={72|264} I=40 K=1 counts={1500,0,300|70,2100}"
        " {||lead=2 T=2400|bad=order}"},
    /* A streamed gradient's largest tiles, one for each of 132 processors; then long experts. */
    {14, "matmul_wgrad" LAYOUTS HALVES " {+|-}x_index K=1 counts=70,3 {H=92928 I=32|H=92925 I=47"
         "|H=84480 I=56|H=76029 I=55|H=67584 I=72|H=59133 I=71|H=50688 I=96|H=42237 I=95"
         "|H=33792 I=120|H=33789 I=119|H=33792 I=144|H=25341 I=143|H=42240 I=48|H=59133 I=31}"},
    {8, WGRAD HALVES " T=9000 K=4 {E=3|E=9 routing=skewed|E=150 routing=hot} {H=285 I=42|H=62 I=148}"
        " {||values=nan|unrouted=30}"},
    {1, "matmul_wgrad +x_index T=20000 K=3 E=9 H=1500 I=8"},
    /* Streamed rows: unaligned weights that a tile or two read, and pieces that overlap. */
    {8, STREAMED HALVES " T=2000 K=2 E=24 H=323 I=299 {||routing=skewed|values=nan}"},
    {8, STREAMED HALVES " T=3000 K=2 E=4 H={35|48} I={531|536} {||unrouted=30 lead=2|shift=3}"},
    {1, "matmul T=2000 K=2 E=24 H=323 I=599"},
    {1, "matmul_act T=6000 K=2 E=4 H=42 I=637"},
    /* Tokens of several turns, and candidates beyond the room for them. */
    {12, "route" FLOATS " T=5 {E=1028 K=8|E=2305 K=33|E=4096 K=64|E=72 K=40|E=200 K=65|E=2048 K=256}" SCORES
         " {|+bias|values=ties|values=wild|replay=1 unrouted=20}"},
    {12, "route" FLOATS " T=4300 {E=64 K=8|E=33 K=5|E=129 K=9|" GROUPS "}" SCORES " {|+bias|values=ties|values=wild}"},
    /* The fewest lanes for a token, which only many tokens get, and the longest rows. */
    {10, "route" FLOATS " {T=140000 E=3 K=1|T=70000 E=13 K=4|T=17000 E=41 K=3|T=9000 E=145 K=11"
         "|T=4300 E=72 K=40|T=4300 E=300 K=45|T=3200 E=1601 K=5}" SCORES " {||values=ties|values=wild}"},
    {6, "route" FLOATS " T=3 E=65536 {K=8|K=64|K=8 groups=8 keep_groups=3}" SCORES " {|+bias|values=ties}"},
    {8, "route_grad" FLOATS " {T=70000 E=3 K=2|T=17000 E=41 K=3|T=4300 E=72 K=40|T=3 E=65536 K=8}"
        GRADIENTS ODD_LAYOUT},
    {0, NULL},
};

#define ANY_WIDTHS " {H={1..80} I={1..80}" ODD_LAYOUT \
                   "|H={8..200/8} I={8..200/8}" ALIGNED_LAYOUT "}"
#define ANY_SLOTS " T={{0..9}|{10..150}} {E={2..5} K=2|E={8..20} K={2..8}}" SLOTS
#define ANY_ROUTER " T={{0..9}|{10..200}} {E={2..9} K=2|E={9..300} K={2..9}" \
                   "|E={33..1100} K={2..33}|" GROUPS "}"

const family random_families[] = {
    {4, "route" FLOATS INTS ANY_ROUTER SCORES ODD_LAYOUT " {||+bias|replay=1 unrouted=10}"},
    {2, "route_grad" FLOATS INTS ANY_ROUTER SCORES ODD_LAYOUT " {|+add} {|wide=1} {|repeats=1}"},
    {3, "plan" INTS " T={{0..40}|{40..5000}} E={{2..40}|{40..3000}} K={1..12}" SLOTS
        " {|align={2..200}|capacity={1..50}} {||ragged=1} {|shift=1}"},
    {1, "plan_sorted" INTS ANY_SLOTS " {|align={1..200}|capacity={1..50}}"},
    {1, "plan_chunks" INTS " T={0..3000} E={1..400} unrouted={0..30}"},
    {6, "{gather {|-row_of_slot|+weights +slot_of_row}|combine {|-weights|+add|+add in_place=1}"
        "|combine_wgrad}" FLOATS ANY_SLOTS ROWS " {||ragged=1} {H={1..300}" ODD_LAYOUT
        "|H={8..1200/8}}"},
    {2, "{act|act_grad}" FLOATS ANY_SLOTS ANY_WIDTHS ACTIVATIONS " +offsets"},
    {12, PRODUCT FLOATS ANY_SLOTS ANY_WIDTHS " {||lead={1..9}|align={2..16}|values=nan}"},
    {2, "{router {|+bias|+router_bias}|router_grad" SUMS "}" FLOATS INTS ANY_ROUTER SCORES
        " H={{1..80}|{8..200/8}}"},
    {4, "{" EXPERTS " {|-h -maps|-ids}|" EXPERTS_GRAD "}" FLOATS ANY_SLOTS ANY_WIDTHS
        " {||ragged=1}"},
    {4, "{" LAYER " {|" INFERENCES "}|" LAYER_GRAD "}" FLOATS ANY_SLOTS ANY_WIDTHS},
    {0, NULL},
};
/* clang-format on */
