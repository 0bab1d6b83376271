#!/bin/sh
# install-tools.sh [--optional] TOOL...
# Installs those of the tools that this machine lacks, with apt or Homebrew. On a terminal it asks first.
# Debian has no helm, so that comes from conda-forge, into ~/.cache/adflow/helm. Ask for it alone.
# With --optional, going without them is no failure.
set -eu
helm_folder=${XDG_CACHE_HOME:-$HOME/.cache}/adflow/helm
PATH=$PATH:/usr/sbin:/usr/local/sbin:$helm_folder/bin

failure=1
if [ "${1:-}" = --optional ]; then
    failure=0
    shift
fi

found() { command -v "$1" >/dev/null; }

has_package() { apt-cache show "$1" 2>/dev/null | grep -q '^Package:'; }

has() {
    case $1 in
        java) "${JAVA_HOME:+$JAVA_HOME/bin/}java" -version 2>&1 | grep -Eq 'version "(1[7-9]|[2-9][0-9])' ;;
        redis) found redis-server || found valkey-server ;;
        mariadb) found mariadbd || found mysqld ;;
        chromium) # The shell takes far less CPU time, so it is installed wherever apt has it.
            found chromium-headless-shell ||
                { ! has_package chromium-headless-shell && { found chromium || found chromium-browser; }; } ;;
        venv) "${PYTHON:-python3}" -c 'import ensurepip' 2>/dev/null ;;
        *) found "$1" ;;
    esac
}

package() {
    case $manager:$1 in
        apt-get:java) # The default is Java 11 on some releases.
            if has_package openjdk-17-jre-headless; then
                echo openjdk-17-jre-headless
            else
                echo default-jre-headless
            fi ;;
        apt-get:promtool) # Older releases have it only together with the server.
            if has_package promtool; then echo promtool; else echo prometheus; fi ;;
        apt-get:chromium)
            if has_package chromium-headless-shell; then echo chromium-headless-shell; else echo chromium; fi ;;
        apt-get:redis | apt-get:mariadb) echo "$1-server" ;;
        apt-get:venv) "${PYTHON:-python3}" -c 'import sys; print("python%d.%d-venv" % sys.version_info[:2])' ;;
        *mamba:helm | conda:helm) echo kubernetes-helm ;;
        brew:npm) echo node ;;
        brew:java) echo temurin ;;
        brew:promtool) echo prometheus ;;
        *) echo "$1" ;;
    esac
}

give_up() {
    echo "Missing:$missing. $1" >&2
    exit "$failure"
}

missing=
for tool; do
    has "$tool" || missing="$missing $tool"
done
[ -n "$missing" ] || exit 0

sudo=
if [ "$missing" = " helm" ] && ! found brew; then
    for manager in micromamba mamba conda; do
        found $manager && break
    done
    found $manager || give_up "Install it, or micromamba, then run make again."
elif [ "$missing" != " helm" ] && found apt-get; then
    manager=apt-get
    [ "$(id -u)" = 0 ] || sudo=sudo
elif found brew; then
    manager=brew
else
    give_up "Install that with this system's package manager, then run make again."
fi

if [ -t 0 ]; then
    printf 'Missing:%s. Install with %s? [Y/n] ' "$missing" "${sudo:+$sudo }$manager" >&2
    read -r answer || answer=n
    case $answer in
        '' | [Yy]*) ;;
        *) give_up "Nothing was installed." ;;
    esac
fi

if [ $manager = apt-get ]; then
    $sudo apt-get update -qq || echo "Going on with the package lists that are there." >&2
    set -- $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends
elif [ $manager = brew ]; then
    set -- brew install
else
    set -- $manager create --yes --quiet --prefix "$helm_folder" --override-channels --channel conda-forge
fi
for tool in $missing; do
    set -- "$@" "$(package "$tool")"
done
"$@" || give_up "The installation failed; its output is above."
