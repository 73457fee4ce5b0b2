"""What all frameworks' compressors have in common."""

from typing import Any


class Compressor:
    """Makes a tensor smaller on its way through an allreduce. Subclass this to do so in your own way."""

    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        """Make a tensor smaller before it is sent.

        Args:
            tensor: The collective's input.

        Returns:
            The tensor to send, and the `ctx` for `decompress`.
        """
        raise NotImplementedError

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        """Undo `compress` on a result.

        Args:
            tensor: The collective's result.
            ctx: The second value that `compress` returned.

        Returns:
            The result, in the type of the input.
        """
        raise NotImplementedError


class NoneCompressor(Compressor):
    """Sends tensors as they are."""

    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        return tensor, None

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        return tensor
