func.func @main(%a: tensor<96x200xf32>, %b: tensor<200x160xf32>, %c: tensor<96x160xf32>) -> tensor<96x160xf32> {
  %sum = linalg.matmul ins(%a, %b : tensor<96x200xf32>, tensor<200x160xf32>)
                       outs(%c : tensor<96x160xf32>) -> tensor<96x160xf32>
  return %sum : tensor<96x160xf32>
}
