"""Show frames in a window, at game speed."""

import os
import signal
import sys
from typing import Any

from cleanrl_utils import video
from cleanrl_utils.errors import Stopped, UsageError, require


class Window:
    def __init__(self, title: str) -> None:
        has_screen = sys.platform != "linux" or {"DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"} & os.environ.keys()
        require(has_screen, "--render needs a screen, and DISPLAY is not set; use --capture-video")
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
        import pygame

        self.pygame = pygame
        try:
            pygame.display.init()
        except pygame.error as error:
            raise UsageError(f"--render cannot open a window ({error}); use --capture-video") from None
        visible = pygame.display.get_driver() not in ("offscreen", "dummy") or "SDL_VIDEODRIVER" in os.environ
        require(visible, "--render cannot reach the screen that DISPLAY names; use --capture-video")
        pygame.display.set_caption(title)
        self.clock = pygame.time.Clock()

    def show(self, frame: Any) -> None:
        """Closing the window, or Escape, stops the program as Ctrl-C would."""
        pygame = self.pygame
        image = pygame.transform.scale_by(pygame.surfarray.make_surface(frame.swapaxes(0, 1)), video.zoom(frame))
        screen = pygame.display.get_surface() or pygame.display.set_mode(image.get_size())
        screen.blit(image, (0, 0))
        pygame.display.flip()
        self.clock.tick(video.FPS)
        for event in pygame.event.get():
            if event.type == pygame.QUIT or (event.type == pygame.KEYDOWN and event.key == pygame.K_ESCAPE):
                raise Stopped(signal.SIGINT)

    def close(self) -> None:
        self.pygame.display.quit()
