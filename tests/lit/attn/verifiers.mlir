// RUN: treadle-opt %s --split-input-file --verify-diagnostics

// expected-error @below {{'q' cannot hold f32}}
attn.attention "a" q <dense f32[4, 8]> k <dense f16[4, 8]> v <dense f16[4, 8]> -> f16 score {
  %0 = attn.dot
  attn.yield %0 : f32
}

// -----

// expected-error @below {{'k' has 0 heads}}
attn.attention "a" q <dense f16[4, 8]> k <dense f16[0, 8]> v <dense f16[4, 8]> -> f16 score {
  %0 = attn.dot
  attn.yield %0 : f32
}

// -----

// expected-error @below {{'v' has a head dim of 513}}
attn.attention "a" q <dense f16[4, 8]> k <dense f16[4, 8]> v <dense f16[4, 513]> -> f16 score {
  %0 = attn.dot
  attn.yield %0 : f32
}

// -----

// expected-error @below {{q cannot be paged}}
attn.attention "a" q <paged f16[4, 8]> k <dense f16[4, 8]> v <dense f16[4, 8]> -> f16 score {
  %0 = attn.dot
  attn.yield %0 : f32
}

// -----

// expected-error @below {{q has a head dim of 8, but k of 16}}
attn.attention "a" q <dense f16[4, 8]> k <dense f16[4, 16]> v <dense f16[4, 8]> -> f16 score {
  %0 = attn.dot
  attn.yield %0 : f32
}

// -----

// expected-error @below {{4 query heads cannot share 3 KV heads}}
attn.attention "a" q <dense f16[4, 8]> k <dense f16[3, 8]> v <dense f16[4, 8]> -> f16 score {
  %0 = attn.dot
  attn.yield %0 : f32
}

// -----

// expected-error @below {{q, k and v mix f16 and bf16}}
attn.attention "a" q <dense f16[4, 8]> k <dense f16[4, 8]> v <dense bf16[4, 8]> -> f16 score {
  %0 = attn.dot
  attn.yield %0 : f32
}

// -----

// expected-error @below {{k and v are stored differently}}
attn.attention "a" q <dense f16[4, 8]> k <dense f16[4, 8]> v <ragged f16[4, 8]> -> f16 score {
  %0 = attn.dot
  attn.yield %0 : f32
}

// -----

// expected-error @below {{k has 4 heads, but v has 2}}
attn.attention "a" q <dense f16[4, 8]> k <dense f16[4, 8]> v <dense f16[2, 8]> -> f16 score {
  %0 = attn.dot
  attn.yield %0 : f32
}

// -----

// expected-error @below {{v is not a slice of k}}
attn.attention "a" q <dense f16[4, 8]> k <dense f16[4, 8]> v <dense f16[4, 16]> -> f16 attributes {valuesInKeys} score {
  %0 = attn.dot
  attn.yield %0 : f32
}

// -----

// expected-error @below {{cannot store 'i32'}}
attn.attention "a" q <dense f16[4, 8]> k <dense f16[4, 8]> v <dense f16[4, 8]> -> i32 score {
  %0 = attn.dot
  attn.yield %0 : f32
}

// -----

// expected-error @below {{declares "s" twice}}
attn.attention "a" q <dense f16[4, 8]> k <dense f16[4, 8]> v <dense f16[4, 8]> -> f16 attributes {parameters = [#attn.parameter<"s" scalar i32>, #attn.parameter<"s" scalar f32>]} score {
  %0 = attn.dot
  attn.yield %0 : f32
}

// -----

// expected-error @below {{parameter "s" cannot be 'f16'}}
attn.attention "a" q <dense f16[4, 8]> k <dense f16[4, 8]> v <dense f16[4, 8]> -> f16 attributes {parameters = [#attn.parameter<"s" scalar f16>]} score {
  %0 = attn.dot
  attn.yield %0 : f32
}

// -----

// expected-error @below {{region 'score' must have no arguments and yield ('f32')}}
attn.attention "a" q <dense f16[4, 8]> k <dense f16[4, 8]> v <dense f16[4, 8]> -> f16 score {
  attn.yield
}

// -----

attn.attention "a" q <dense f16[4, 8]> k <dense f16[4, 8]> v <dense f16[4, 8]> -> f16 score {
  // expected-error @below {{cannot be in region 'score'}}
  %s = attn.weighted_sum
  %0 = attn.dot
  attn.yield %0 : f32
}

// -----

attn.attention "a" q <dense f16[4, 8]> k <dense f16[4, 8]> v <dense f16[4, 8]> -> f16 score {
  // expected-error @below {{is not a scalar op}}
  %s = builtin.unrealized_conversion_cast to f32
  %0 = attn.dot
  attn.yield %0 : f32
}

// -----

attn.attention "a" q <dense f16[4, 8]> k <dense f16[4, 8]> v <dense f16[4, 8]> -> f16 attributes {parameters = []} score {
  // expected-error @below {{names "s", which is not a parameter}}
  %s = attn.arg "s" : f32
  %0 = attn.dot
  attn.yield %0 : f32
}

// -----

attn.attention "a" q <dense f16[4, 8]> k <dense f16[4, 8]> v <dense f16[4, 8]> -> f16 attributes {parameters = [#attn.parameter<"t" table f32 [-1]>]} score {
  // expected-error @below {{does not agree with}}
  %s = attn.read "t"[] : f32 -> f32
  %0 = attn.dot
  attn.yield %0 : f32
}

// -----

// expected-error @below {{the transform has no dense or ragged parameter}}
attn.transform "t" [#attn.parameter<"s" scalar f32>] -> [] {
  attn.yield
}

// -----

// expected-error @below {{'y' is dense, but 'x' is ragged}}
attn.transform "t" [#attn.parameter<"x" ragged f16 [2, 8]>, #attn.parameter<"y" dense f16 [2, 8]>] -> [] {
  attn.yield
}

// -----

// expected-error @below {{'x' has 3 axes after its tokens}}
attn.transform "t" [#attn.parameter<"x" ragged f16 [2, 8, 2]>] -> [] {
  attn.yield
}

// -----

// expected-error @below {{'x' cannot hold i32}}
attn.transform "t" [#attn.parameter<"x" ragged i32 [2, 8]>] -> [] {
  attn.yield
}

// -----

attn.transform "t" [#attn.parameter<"x" ragged f16 [2, 8]>] -> [] {
  // expected-error @below {{cannot be in a transform}}
  %0 = attn.coord k_pos
  attn.yield
}

// -----

attn.transform "t" [#attn.parameter<"x" ragged f16 [2, 8]>] -> [] {
  %0 = attn.pair
  %1 = arith.sitofp %0 : i32 to f32
  // expected-error @below {{uses a pair outside the angle of a rotation}}
  attn.store "x", %1
  attn.yield
}

// -----

attn.transform "t" [#attn.parameter<"x" ragged f16 [2, 8]>] -> [] {
  %x = attn.load "x" : f32
  %one = arith.constant 1.0 : f32
  // expected-error @below {{needs an even number of channels within a row}}
  %0 = attn.rotate <halves 3> %x, %one, %one
  attn.yield
}

// -----

attn.transform "t" [#attn.parameter<"x" ragged f16 [2, 8]>] -> [] {
  %x = attn.load "x" : f32
  // expected-error @below {{has an angle that depends on the channel}}
  %0 = attn.rotate <halves 8> %x, %x, %x
  attn.yield
}

// -----

attn.transform "t" [#attn.parameter<"x" ragged f16 [2, 8]>, #attn.parameter<"t" table f32 [4]>] -> [] {
  %x = attn.load "x" : f32
  // expected-error @below {{'t' cannot be assigned}}
  attn.store "t", %x
  attn.yield
}

// -----

attn.transform "t" [#attn.parameter<"x" ragged f16 [2, 8]>, #attn.parameter<"c" paged f16 [2, 8]>] -> [] {
  %x = attn.load "x" : f32
  // expected-error @below {{'c' is paged, so it takes a slot}}
  attn.store "c", %x
  attn.yield
}

// -----

attn.transform "t" [#attn.parameter<"x" ragged f16 [2, 8]>] -> [] {
  %x = attn.load "x" : f32
  // expected-error @below {{'x' is assigned twice}}
  attn.store "x", %x
  attn.store "x", %x
  attn.yield
}

// -----

attn.transform "t" [#attn.parameter<"x" ragged f16 [2, 8]>, #attn.parameter<"y" ragged f16 [2, 8]>] -> [] {
  %x = attn.load "x" : f32
  // expected-error @below {{'y' is computed from 'x', which is assigned too}}
  attn.store "y", %x
  attn.store "x", %x
  attn.yield
}

// -----

attn.transform "t" [#attn.parameter<"x" ragged f16 [2, 8]>] -> [#attn.parameter<"y" ragged f16 [2, 8]>] {
  %y = attn.load "y" : f32
  // expected-error @below {{'y' is a result, and cannot be read}}
  attn.store "y", %y
  attn.yield
}

// -----

attn.transform "t" [#attn.parameter<"x" ragged f16 [2, 8]>, #attn.parameter<"y" ragged f16 [4, 8]>] -> [] {
  %x = attn.load "x" : f32
  // expected-error @below {{'y' has 4 heads, but 'x' has 2}}
  attn.store "y", %x
  attn.yield
}

// -----

attn.transform "t" [#attn.parameter<"x" ragged f16 [2, 8]>, #attn.parameter<"y" ragged f16 [2, 16]>] -> [] {
  %x = attn.load "x" : f32
  // expected-error @below {{'y' is computed from rows of 16 channels, but 'x' has 8}}
  attn.store "y", %x
  attn.yield
}

// -----

attn.transform "t" [#attn.parameter<"x" ragged f16 [2, 8]>, #attn.parameter<"y" ragged f16 [2]>] -> [] {
  %x = attn.load "x" : f32
  // expected-error @below {{'y' has one value per head, but is given a row}}
  attn.store "y", %x
  attn.yield
}

// -----

attn.transform "t" [#attn.parameter<"x" ragged f16 [2, 8]>, #attn.parameter<"c" paged f16 [2, 8]>] -> [] {
  %x = attn.load "x" : f32
  %0 = attn.coord q_head
  // expected-error @below {{the slot of 'c' varies within a token}}
  attn.store "c"[%0, %0], %x
  attn.yield
}

// -----

attn.transform "t" [#attn.parameter<"y" ragged f16 [2]>] -> [] {
  %one = arith.constant 1.0 : f32
  %0 = attn.reduce sum %one
  // expected-error @below {{'y' reduces a row, but reads none}}
  attn.store "y", %0
  attn.yield
}

// -----

attn.transform "t" [#attn.parameter<"x" ragged f16 [2, 8]>] -> [] {
  %x = attn.load "x" : f32
  %one = arith.constant 1.0 : f32
  %0 = attn.rotate <halves 8 at 2> %x, %one, %one
  // expected-error @below {{a rope turns channels up to 10, but the row has 8}}
  attn.store "x", %0
  attn.yield
}

// -----

attn.transform "t" [#attn.parameter<"x" ragged f16 [2, 8]>] -> [] {
  %x = attn.load "x" : f32
  %one = arith.constant 1.0 : f32
  %0 = attn.rotate <halves 8> %x, %one, %one
  %1 = attn.rotate <interleaved 4> %0, %one, %one
  // expected-error @below {{'x' pairs some channels in two ways}}
  attn.store "x", %1
  attn.yield
}

// -----

attn.transform "t" [#attn.parameter<"x" ragged f16 [2, 8]>] -> [] {
  // expected-error @below {{names no function of its type}}
  %0 = attn.call "f"() : () -> f32
  attn.store "x", %0
  attn.yield
}
attn.function "f" [] cuda "return 1;" : () -> i32

// -----

// expected-error @below {{needs a scalar for each input, and one as its result}}
attn.function "f" ["x"] cuda "return x;" : (f16) -> f32

// -----

// expected-error @below {{needs a twin of its own type, made of arith and math}}
attn.function "f" [] cuda "return 1;" : () -> i32 twin {
  %0 = attn.coord request
  attn.yield %0 : i32
}
