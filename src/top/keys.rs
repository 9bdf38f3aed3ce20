//! What each key does.

use std::ops::ControlFlow;

use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use super::screen::Screen;

const PAGE_ROWS: isize = 10;
/// No volume's name is longer.
const FILTER_BYTES_MAX: usize = 128;

/// Breaks if `top` is to end.
pub(super) fn press(screen: &mut Screen, key: KeyEvent) -> ControlFlow<()> {
    match key.code {
        KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => {
            return ControlFlow::Break(());
        }
        code if screen.is_typing => edit_filter(screen, code),
        KeyCode::Char('q') | KeyCode::Esc => return ControlFlow::Break(()),
        KeyCode::Up | KeyCode::Char('k') => screen.step(-1),
        KeyCode::Down | KeyCode::Char('j') => screen.step(1),
        KeyCode::PageUp => screen.step(-PAGE_ROWS),
        KeyCode::PageDown => screen.step(PAGE_ROWS),
        KeyCode::Home => screen.step(isize::MIN),
        KeyCode::End => screen.step(isize::MAX),
        KeyCode::Tab => screen.switch_list(),
        KeyCode::Char('l') => screen.shows_latency ^= true,
        KeyCode::Char('u') => screen.query.unhealthy ^= true,
        KeyCode::Char('/') => screen.is_typing = true,
        _ => {}
    }
    ControlFlow::Continue(())
}

fn edit_filter(screen: &mut Screen, code: KeyCode) {
    let mut text = screen.query.filter.take().unwrap_or_default();
    match code {
        KeyCode::Char(letter) if text.len() < FILTER_BYTES_MAX => text.push(letter),
        KeyCode::Backspace => _ = text.pop(),
        KeyCode::Esc => text.clear(),
        _ => {}
    }
    screen.is_typing = !matches!(code, KeyCode::Enter | KeyCode::Esc);
    screen.query.filter = Some(text).filter(|text| !text.is_empty());
}
