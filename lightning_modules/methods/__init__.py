"""One method a file. Every public class here that can be built is a `--model`."""
