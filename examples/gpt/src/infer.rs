//! `gpt eval` and `gpt sample`. Both compute in f32.

use std::io::{Write, stdout};
use std::path::PathBuf;

use anyaccel::ops::Generator;
use anyaccel::{Buffer, Device, Graph, View};
use anyhow::{Result, ensure};

use crate::folder::Folder;
use crate::model::{Cache, Model};
use crate::text;

#[derive(clap::Args)]
pub struct Eval {
    /// A Hugging Face folder
    #[arg(long, value_name = "DIR")]
    model: PathBuf,
    /// The text to predict. A long one is cut into pieces as long as the model's context
    file: PathBuf,
}

pub fn eval(options: &Eval, device: Device) -> Result<()> {
    let Folder { description, weights, .. } = Folder::read(&options.model)?;
    let ids = text::read(&options.file, &description.tokenizer)?;
    ensure!(ids.len() > 1, "{:?} is too short: a loss needs at least two tokens", options.file);
    let (layout, context) = (&description.layout, description.layout.config.n_positions);
    let model = Model::<f32>::new(layout, &weights, 1, device)?;
    drop(weights);

    let (predicted, ids) = (ids.len() - 1, Buffer::from_slice(&ids, device)?);
    let mut losses = Buffer::zeroed(predicted.div_ceil(context), device)?;
    for (piece, start) in (0..predicted).step_by(context).enumerate() {
        let end = predicted.min(start + context);
        let mut logits = model.predict(ids.slice(start..end)?, end - start, None)?;
        model.kernels.cross_entropy(
            &mut logits,
            ids.slice(start + 1..=end)?,
            losses.slice_mut(piece..=piece)?,
            1.0,
        )?;
    }
    let total: f64 = losses.to_vec(None)?.into_iter().map(f64::from).sum();
    Ok(writeln!(stdout(), "loss {:.4}", total / predicted as f64)?)
}

#[derive(clap::Args)]
pub struct Sample {
    /// A Hugging Face folder
    #[arg(long, value_name = "DIR")]
    model: PathBuf,
    /// The text to continue
    prompt: String,
    /// The most tokens to add
    #[arg(long, value_name = "N", default_value_t = 60)]
    tokens: usize,
    /// How freely to choose; 0 always takes the likeliest token
    #[arg(long, value_name = "T", default_value_t = 0.8)]
    temperature: f32,
    /// Fixes the choices
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
}

pub fn sample(options: &Sample, device: Device) -> Result<()> {
    ensure!((0.0..=100.0).contains(&options.temperature), "--temperature must be from 0 to 100");
    let Folder { description, weights, .. } = Folder::read(&options.model)?;
    let (tokenizer, layout, config) =
        (&description.tokenizer, &description.layout, &description.layout.config);
    let (known, mut ids) = (tokenizer.size(), text::encode(&options.prompt, tokenizer)?);
    if ids.is_empty() {
        ids.extend(config.bos_token_id.filter(|id| (0..known as i64).contains(id)).map(|id| id as u32));
    }
    ensure!(!ids.is_empty(), "the prompt is empty, and this model has no token that starts a text");
    let model = Model::<f32>::new(layout, &weights, 1, device)?;
    drop(weights);

    let mut cache = Cache::new(&model, ids.len().saturating_add(options.tokens))?;
    let (mut token, mut uniform) = (Buffer::<u32>::new(1, device)?, Buffer::<f32>::new(known, device)?);
    let mut random = Generator::new(options.seed, device)?;
    let mut choose = |logits: Buffer<f32>, token: &mut Buffer<u32>| {
        random.uniform(&mut uniform, 0.0..1.0, None)?;
        model.kernels.choose(&logits, &mut uniform, options.temperature, token)
    };
    let mut step = Graph::capture(device, || {
        choose(model.predict(View::from(&token), 1, Some(&mut cache))?, &mut token)
    })?;

    let (mut out, prompt) = (stdout(), ids.len());
    write!(out, "{}", options.prompt)?;
    let mut shown = tokenizer.decode(&ids)?.len();
    let mut show = |ids: &[u32]| -> Result<()> {
        // A token may end within a character, which then waits for the next.
        let text = tokenizer.decode(ids)?;
        let new = text.get(shown..).unwrap_or_default().trim_end_matches(char::REPLACEMENT_CHARACTER);
        shown += new.len();
        write!(
            out,
            "{}",
            new.replace(|letter: char| letter.is_control() && !letter.is_whitespace(), "\u{fffd}")
        )?;
        Ok(out.flush()?)
    };
    for _ in 0..options.tokens {
        cache.set_length(ids.len())?;
        if (prompt + 1..=config.n_positions).contains(&ids.len()) {
            step.replay(None)?;
        } else {
            // The prompt, or a text past the model's context, in which every token has a new position.
            let recent = Buffer::from_slice(&ids[ids.len().saturating_sub(config.n_positions)..], device)?;
            choose(model.predict(View::from(&recent), 1, Some(&mut cache))?, &mut token)?;
        }
        show(&ids)?;
        match token.to_vec(None)?[0] {
            end if config.is_end(end) => break,
            next => ids.push(next),
        }
    }
    show(&ids)?;
    Ok(writeln!(stdout())?)
}
