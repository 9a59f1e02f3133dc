//! A tokio service that answers urgent requests on one stream while bulk work runs on another.

use std::time::{Duration, Instant};

use anyaccel::{Buffer, Device, DeviceManager, Priority, Result};

/// Keeps the device busy with large uploads and copies until it is cancelled.
async fn bulk_work(device: Device, rounds: &mut u32) -> Result<()> {
    let mut data = vec![1.0f32; 8 << 20];
    let (mut table, mut backup) = (Buffer::new(data.len(), device)?, Buffer::new(data.len(), device)?);
    loop {
        // The transfer owns both ends and gives them back, so this future may be dropped at any `.await`.
        (table, data) = table.upload_owned(data, None).await?;
        backup.copy_from(&table, None)?;
        backup.ready_event()?.await?;
        *rounds += 1;
    }
}

/// Sends a request's numbers to the device and back.
async fn answer(device: Device, request: Vec<u32>) -> Result<Vec<u32>> {
    let (buffer, request) = Buffer::new(request.len(), device)?.upload_owned(request, None).await?;
    let (_, reply) = buffer.clone_to(device)?.download_owned(vec![0; request.len()], None).await?;
    Ok(reply)
}

async fn serve() -> Result<(), Box<dyn std::error::Error>> {
    let manager = anyaccel::manager()?;
    let device = manager.assigned_device()?;
    let bulk = manager.create_stream(device, Priority::LOW)?;
    let urgent = manager.create_stream(device, Priority::HIGH)?;
    println!("serving on {device}");

    // Each task keeps its stream as the current one, whichever thread polls it.
    let background = tokio::spawn(bulk.scope_future(async move {
        let mut rounds = 0;
        // The timeout cancels the work, most likely in the middle of a copy.
        let outcome = tokio::time::timeout(Duration::from_millis(500), bulk_work(device, &mut rounds)).await;
        outcome.unwrap_or(Ok(())).map(|()| rounds)
    }));
    for id in 0..5 {
        tokio::time::sleep(Duration::from_millis(50)).await;
        let (asked, request) = (Instant::now(), vec![id; 1024]);
        let reply = tokio::spawn(urgent.scope_future(answer(device, request.clone()))).await??;
        assert_eq!(reply, request);
        println!("request {id} answered in {:.1?}", asked.elapsed());
    }
    println!("bulk work cancelled after {} rounds", background.await??);
    Ok(manager.synchronize(device)?)
}

#[tokio::main]
async fn main() -> std::process::ExitCode {
    serve().await.map_or_else(
        |error| {
            eprintln!("error: {error}");
            std::process::ExitCode::FAILURE
        },
        |()| std::process::ExitCode::SUCCESS,
    )
}
