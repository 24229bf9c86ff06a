// The input buffer. It gives the BLOCK bytes at any byte address, three cycles later, so a window
// over an image of few channels takes a whole run of pixels at a time. Even and odd vectors lie in
// banks of their own, and the bytes are cut from one vector of each.
module nk_accel_window (
    input  logic                       clk_i,
    input  logic                       write_i,
    input  logic [               17:0] write_address_i,
    input  logic [8*nk_isa::BLOCK-1:0] data_i,
    input  logic                       read_i,
    input  logic [               21:0] address_i,
    input  logic                       signed_i,
    output logic [9*nk_isa::BLOCK-1:0] vector_o
);
  localparam int BLOCK = nk_isa::BLOCK;
  localparam int BYTE = $clog2(BLOCK);
  localparam int DEPTH = nk_isa::INPUT_ENTRIES / 2;
  localparam int ROW = $clog2(DEPTH);

  logic [16*BLOCK-1:0] banks;
  logic [24*BLOCK-1:0] ring;
  logic [8*BLOCK-1:0] bytes;
  logic [BYTE:0] shift;

  for (genvar bank = 0; bank < 2; bank++) begin : half
    nk_accel_ram #(
        .WIDTH(8 * BLOCK),
        .DEPTH(DEPTH)
    ) ram (
        .clk_i,
        .write_i        (write_i && write_address_i[0] == 1'(bank)),
        .write_address_i(write_address_i[1+:ROW]),
        .data_i,
        .read_i,
        .read_address_i (address_i[BYTE+1+:ROW] + ROW'(bank == 0 && address_i[BYTE])),
        .data_o         (banks[8*BLOCK*bank+:8*BLOCK])
    );
  end

  nk_delay #(.WIDTH(BYTE + 1), .CYCLES(2)) later (
      .clk_i, .rst_i(1'b0), .advance_i(1'b1), .data_i(address_i[BYTE:0]), .data_o(shift));

  assign ring  = {banks[8*BLOCK-1:0], banks};
  assign bytes = ring[{1'b0, shift, 3'd0}+:8*BLOCK];

  always_ff @(posedge clk_i)
    for (int i = 0; i < BLOCK; i++) vector_o[9*i+:9] <= {signed_i && bytes[8*i+7], bytes[8*i+:8]};
endmodule
