// CYCLES registers in a row, which move while advance_i is high and are cleared by a reset.
module nk_delay #(
    parameter int WIDTH  = 1,
    parameter int CYCLES = 1   // At least 1
) (
    input  logic             clk_i,
    input  logic             rst_i,
    input  logic             advance_i,
    input  logic [WIDTH-1:0] data_i,
    output logic [WIDTH-1:0] data_o
);
  logic [CYCLES*WIDTH-1:0] line_q;

  assign data_o = line_q[CYCLES*WIDTH-1-:WIDTH];
  always_ff @(posedge clk_i)
    if (rst_i) line_q <= '0;
    else if (advance_i) line_q <= (CYCLES * WIDTH)'({line_q, data_i});
endmodule
