"""Export turns a trained model into a bundle: it writes the ONNX graphs, quantises them to int8, and checks both."""
