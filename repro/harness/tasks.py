"""Background tasks that end with the block that started them, and never fail unseen."""

import asyncio
from collections.abc import Coroutine
from contextlib import AsyncExitStack
from typing import Any


async def end_task(task: asyncio.Task[Any]) -> None:
    """Cancel it and wait. If it had failed by itself, that is raised."""
    task.cancel()
    await asyncio.wait([task])
    if not task.cancelled():
        task.result()


def beside(stack: AsyncExitStack, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
    task = asyncio.create_task(work)
    stack.push_async_callback(end_task, task)
    return task
