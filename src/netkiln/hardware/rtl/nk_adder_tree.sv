// The sum of TERMS numbers, modulo 2^OUT_BITS. Each level adds pairs in one carry chain, and ends
// in a register. Latency: $clog2(TERMS).
module nk_adder_tree #(
    parameter int TERMS    = 2,
    parameter int IN_BITS  = 8,
    parameter bit SIGNED   = 1,
    parameter int OUT_BITS = 9
) (
    input  logic                     clk_i,
    input  logic                     advance_i,
    input  logic [TERMS*IN_BITS-1:0] terms_i,
    output logic [     OUT_BITS-1:0] sum_o
);
  localparam int LEVELS = $clog2(TERMS);

  for (genvar level = 0; level <= LEVELS; level++) begin : g_level
    localparam int COUNT = (TERMS + (1 << level) - 1) >> level;
    localparam int BITS = IN_BITS + level;
    logic [COUNT*BITS-1:0] sums;

    if (level == 0) begin : g_terms
      assign sums = terms_i;
    end else begin : g_pairs
      localparam int BELOW = (TERMS + (1 << (level - 1)) - 1) >> (level - 1);
      logic [2*COUNT*(BITS-1)-1:0] below;

      function automatic logic [BITS-1:0] widened(input logic [BITS-2:0] x);
        widened = {SIGNED && x[BITS-2], x};
      endfunction

      assign below = (2 * COUNT * (BITS - 1))'(g_level[level-1].sums[BELOW*(BITS-1)-1:0]);
      always_ff @(posedge clk_i)
        if (advance_i)
          for (int i = 0; i < COUNT; i++)
            sums[i*BITS+:BITS] <=
                widened(below[2*i*(BITS-1)+:BITS-1]) + widened(below[(2*i+1)*(BITS-1)+:BITS-1]);
    end
  end

  logic [IN_BITS+LEVELS-1:0] root;
  logic unused;
  assign root   = g_level[LEVELS].sums;
  assign sum_o  = OUT_BITS'($signed({SIGNED && root[IN_BITS+LEVELS-1], root}));
  assign unused = clk_i | advance_i;
endmodule
