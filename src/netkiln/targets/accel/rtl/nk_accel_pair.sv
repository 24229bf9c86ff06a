// The dot products of one input vector with two filters' weights, after 1 + log2(BLOCK) cycles.
// The weights come a cycle before the input, whose elements have 9 bits so that they hold int8 and
// uint8 alike. A product then still fits 16 bits, and two of them fit one multiplier of 25 x 18.
module nk_accel_pair (
    input  logic                                clk_i,
    input  logic                                enable_i,
    input  logic [         9*nk_isa::BLOCK-1:0] vector_i,
    input  logic [         8*nk_isa::BLOCK-1:0] even_i,
    input  logic [         8*nk_isa::BLOCK-1:0] odd_i,
    output logic [15+$clog2(nk_isa::BLOCK) : 0] even_o,
    output logic [15+$clog2(nk_isa::BLOCK) : 0] odd_o
);
  localparam int BLOCK = nk_isa::BLOCK;

  logic [16*BLOCK-1:0] evens, odds;

  for (genvar i = 0; i < BLOCK; i++) begin : element
    logic signed [8:0] x;
    logic signed [7:0] even, odd;
    assign {x, even, odd} = {vector_i[9*i+:9], even_i[8*i+:8], odd_i[8*i+:8]};

    if (nk_isa::PAIRED != 0) begin : paired
      // Adding 2^15 keeps the lower product from borrowing from the upper.
      logic signed [24:0] both_q;
      logic signed [31:0] products_q;
      always_ff @(posedge clk_i)
        if (enable_i) begin
          products_q <= 32'(both_q) * 32'(x) + 32'sh8000;
          both_q <= {9'(odd) - {8'd0, even[7]}, 16'(even)};
        end
      assign {odds[16*i+:16], evens[16*i+:16]} = products_q ^ 32'h8000;
    end else begin : single
      logic signed [7:0] even_q, odd_q;
      logic signed [15:0] even_product_q, odd_product_q;
      always_ff @(posedge clk_i)
        if (enable_i) begin
          even_product_q <= 16'(even_q) * 16'(x);
          odd_product_q <= 16'(odd_q) * 16'(x);
          {even_q, odd_q} <= {even, odd};
        end
      assign {odds[16*i+:16], evens[16*i+:16]} = {odd_product_q, even_product_q};
    end
  end

  nk_adder_tree #(.TERMS(BLOCK), .IN_BITS(16), .OUT_BITS(16 + $clog2(BLOCK))) even_sum (
      .clk_i, .advance_i(enable_i), .terms_i(evens), .sum_o(even_o));
  nk_adder_tree #(.TERMS(BLOCK), .IN_BITS(16), .OUT_BITS(16 + $clog2(BLOCK))) odd_sum (
      .clk_i, .advance_i(enable_i), .terms_i(odds), .sum_o(odd_o));
endmodule
