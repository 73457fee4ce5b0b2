//! The launcher's workers: one supervisor for each host that is on offer and has not failed.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use roundel_membership::machine::{MAX_BACKOFF, MIN_BACKOFF, MembershipState, Worker, WorkerHealth, doubled};
use roundel_membership::{LastReport, MembershipKey, Timestamp, WorkerId};
use roundel_rendezvous::{Connection, network};
use tokio::sync::Notify;
use tokio::task::JoinHandle;

use super::offers::{Offer, Route};
use super::options::Options;
use super::ssh::launcher::Ssh;
use crate::output::say;
use crate::program::Program;
use crate::supervisor::{Setting, Supervisor};

const FOR_GOOD: Timestamp = Timestamp(u64::MAX);

struct Hand {
    id: WorkerId,
    offer: Offer,
    slots: u16,
    retired: bool,
    uplink: Connection,
    /// The supervisor, or the connection to one on another host.
    supervisor: JoinHandle<io::Result<()>>,
    /// Why that connection has ended.
    loss: Arc<OnceLock<String>>,
}

/// A host that has failed.
#[derive(Default)]
struct Ban {
    failures: u32,
    until: Timestamp,
}

pub(super) struct Crew {
    program: Program,
    options: Arc<Options>,
    ssh: Arc<Ssh>,
    hands: Vec<Hand>,
    hired: u64,
    bans: HashMap<String, Ban>,
    /// Notified when a worker's report changes, and when its supervisor ends.
    pub(super) changed: Arc<Notify>,
}

impl Crew {
    pub(super) fn new(program: Program, options: Arc<Options>, ssh: Ssh) -> Self {
        Self {
            program,
            options,
            ssh: Arc::new(ssh),
            hands: Vec::new(),
            hired: 0,
            bans: HashMap::new(),
            changed: Arc::default(),
        }
    }

    /// Retires the workers whose hosts are gone or banned, and starts those that there is room for.
    pub(super) fn follow(
        &mut self,
        offers: &[Offer],
        ledger: &MembershipState,
        now: Timestamp,
    ) -> io::Result<()> {
        let is_usable = |offer: &&Offer| self.bans.get(&offer.host).is_none_or(|ban| ban.until <= now);
        let usable: Vec<_> = offers.iter().filter(is_usable).collect();
        self.hands.retain_mut(|hand| {
            hand.retired |= !usable.contains(&&hand.offer);
            let is_done = hand.retired
                && !hand.uplink.reports.borrow().is_busy()
                && ledger.everyone().all(|member| member.worker != hand.id);
            if is_done {
                hand.supervisor.abort();
            }
            !is_done
        });
        for offer in usable {
            let slots =
                offer.slots.min(self.options.most() - self.active().map(|hand| hand.slots).sum::<u16>());
            if slots > 0 && self.active().all(|hand| hand.offer != *offer) {
                self.hire(offer, slots, offers)?;
            }
        }
        Ok(())
    }

    fn active(&self) -> impl Iterator<Item = &Hand> {
        self.hands.iter().filter(|hand| !hand.retired)
    }

    /// Whether the workers would be enough if all answered.
    pub(super) fn has_slots(&self, wanted: u16) -> bool {
        self.active().map(|hand| hand.slots).sum::<u16>() >= wanted
    }

    /// Where a worker on this machine listens.
    fn own_address(&self, offers: &[Offer]) -> io::Result<IpAddr> {
        let is_alone = self.options.host_discovery_script.is_none()
            && offers.iter().all(|offer| offer.route == Route::Here);
        let toward_others = |offer: &Offer| match offer.route {
            Route::Ssh(address) => address.filter(|address| !address.is_loopback()),
            Route::Here => None,
        };
        match &self.ssh.interfaces {
            _ if is_alone => Ok(Ipv4Addr::LOCALHOST.into()),
            Some(names) => network::address_of(names),
            None => Ok(offers.iter().find_map(toward_others).unwrap_or(Ipv4Addr::UNSPECIFIED.into())),
        }
    }

    fn hire(&mut self, offer: &Offer, slots: u16, offers: &[Offer]) -> io::Result<()> {
        if self.options.verbose {
            let how = if offer.route == Route::Here { "this machine" } else { "through ssh" };
            say(format_args!("horovodrun: {} ({how}) gets {slots} of the processes.", offer.host));
        }
        let hostname = self.options.names_hosts().then(|| offer.host.clone());
        let (program, loss) =
            (Program { hostname, ..self.program.clone() }, Arc::<OnceLock<String>>::default());
        let (supervisor, uplink) = if offer.route == Route::Here {
            let (supervisor, uplink) =
                Supervisor::new(program, self.own_address(offers)?, slots, Setting::Launcher)?;
            (tokio::spawn(async { supervisor.run().await.map(drop) }), uplink)
        } else {
            let (connection, uplink) = self.ssh.clone().start(program, offer.host.clone(), slots);
            let (loss, changed) = (loss.clone(), self.changed.clone());
            let connection = async move {
                if let Err(error) = connection.await {
                    loss.get_or_init(|| error.to_string());
                }
                changed.notify_one();
                Ok(())
            };
            (tokio::spawn(connection), uplink)
        };
        let (mut reports, changed) = (uplink.reports.clone(), self.changed.clone());
        tokio::spawn(async move {
            while reports.changed().await.is_ok() {
                changed.notify_one();
            }
            changed.notify_one();
        });
        self.hired += 1;
        let id = WorkerId(self.hired.to_string());
        self.hands.push(Hand { id, offer: offer.clone(), slots, retired: false, uplink, supervisor, loss });
        Ok(())
    }

    /// Marks a worker as lost, although its supervisor may still run.
    pub(super) fn give_up_on(&self, worker: &WorkerId) {
        for hand in self.hands.iter().filter(|hand| hand.id == *worker) {
            hand.loss.get_or_init(|| "it has stopped answering".into());
        }
    }

    /// Removes a worker that is lost, and bans its host. Returns the host and the cause.
    pub(super) fn take_loss(&mut self, now: Timestamp) -> Option<(String, String)> {
        let index = self.hands.iter().position(|hand| hand.loss.get().is_some())?;
        let host = self.ban(&self.hands[index].id.clone(), now)?;
        let hand = self.hands.remove(index);
        hand.supervisor.abort();
        Some((host, hand.loss.get()?.clone()))
    }

    /// Whether there are hosts, and none will ever be used again.
    pub(super) fn has_banned_all(&self, offers: &[Offer]) -> bool {
        let is_banned = |offer: &Offer| self.bans.get(&offer.host).is_some_and(|ban| ban.until == FOR_GOOD);
        self.hands.is_empty() && !offers.is_empty() && offers.iter().all(is_banned)
    }

    /// Bans the worker's host, for good unless there is a cooldown. Returns the host.
    pub(super) fn ban(&mut self, worker: &WorkerId, now: Timestamp) -> Option<String> {
        self.ban_for(worker, self.cooldown(), now).map(|(host, _)| host)
    }

    /// Bans the worker's host for a time that doubles. Returns the host and that time.
    pub(super) fn back_off(&mut self, worker: &WorkerId, now: Timestamp) -> Option<(String, Duration)> {
        let (host, until) =
            self.ban_for(worker, self.cooldown().or(Some([MIN_BACKOFF, MAX_BACKOFF])), now)?;
        Some((host, now.until(until)))
    }

    fn cooldown(&self) -> Option<[Duration; 2]> {
        match self.options.blacklist_cooldown_range[..] {
            [low, high] if self.options.is_elastic() => {
                Some([low, high].map(|seconds| Duration::from_secs(seconds.into())))
            }
            _ => None,
        }
    }

    fn ban_for(
        &mut self,
        worker: &WorkerId,
        cooldown: Option<[Duration; 2]>,
        now: Timestamp,
    ) -> Option<(String, Timestamp)> {
        let host = self.hands.iter().find(|hand| hand.id == *worker)?.offer.host.clone();
        let ban = self.bans.entry(host.clone()).or_default();
        ban.until = cooldown.map_or(FOR_GOOD, |[low, high]| now + doubled(low, ban.failures, high));
        ban.failures += 1;
        Some((host, ban.until))
    }

    /// When the next ban ends.
    pub(super) fn next_pardon(&self, now: Timestamp) -> Option<Timestamp> {
        self.bans.values().map(|ban| ban.until).filter(|until| now < *until && *until < FOR_GOOD).min()
    }

    pub(super) fn workers(&self) -> Vec<Worker> {
        let worker = |hand: &Hand| Worker {
            id: hand.id.clone(),
            health: if hand.retired { WorkerHealth::Retired } else { WorkerHealth::Present },
            last_report: Some(LastReport {
                report: Arc::new(hand.uplink.reports.borrow().clone()),
                connected: true,
            })
            .filter(|last_report| !last_report.report.host.ports.is_empty()),
        };
        self.hands.iter().map(worker).collect()
    }

    pub(super) fn direct(&self, ledger: &MembershipState, key: &MembershipKey) {
        self.hands.iter().for_each(|hand| hand.uplink.direct(ledger.directive(&hand.id, key)));
    }

    /// A supervisor on this machine ends unasked only on an error of its own.
    pub(super) fn has_lost_a_supervisor(&self) -> bool {
        self.hands.iter().any(|hand| hand.offer.route == Route::Here && hand.supervisor.is_finished())
    }

    /// Waits for all supervisors, and returns the first error among them.
    pub(super) async fn disband(mut self) -> io::Result<()> {
        let mut outcome = Ok(());
        for hand in &mut self.hands {
            outcome = outcome.and((&mut hand.supervisor).await?);
        }
        outcome
    }
}
