"""Where secrets are kept, as data. A folder stands for everything in it."""


def all_but(word: str) -> list[str]:
    """Plain globs that together match every text but one, so that grep and git can be given the very same rule."""
    shorter = [word[:length] for length in range(len(word))]
    return [*shorter, *(f"{start}[!{letter}]*" for start, letter in zip(shorter, word, strict=True)), f"{word}?*"]


_DOTENV_VARIANTS = [f".env.{glob}" for glob in all_but("example")]

# Secret in any folder.
NAMES = (
    ".co",
    ".env",
    *_DOTENV_VARIANTS,
    ".ssh",
    ".gnupg",
    ".netrc",
    ".git-credentials",
    ".bash_history",
    ".zsh_history",
    "ssh_host_*_key",
)

_CLOUD = """
    .aws .azure .oci .boto .s3cfg .gsutil .aliyun .bluemix .fly .config/gcloud .config/doctl .config/hcloud
    .config/linode-cli .config/scw .config/openstack .config/rclone .config/heroku .config/netlify .config/.wrangler
    .wrangler .cloudflared .config/configstore .local/share/com.vercel.cli .databrickscfg .terraformrc
    .terraform.d/credentials.tfrc.json .pulumi/credentials.json .vault-token .config/sops .config/op
"""
_CLUSTERS = ".kube .minikube .talos .config/argocd .config/helm/registry .config/helm/repositories.yaml"
_REGISTRIES = """
    .docker/config.json .dockercfg .config/containers/auth.json .npmrc .yarnrc .yarnrc.yml .pypirc .pip .config/pip
    .config/pypoetry/auth.toml .local/share/uv/credentials .cargo/credentials .cargo/credentials.toml .gem/credentials
    .local/share/gem/credentials .bundle/config .m2/settings.xml .m2/settings-security.xml .gradle/gradle.properties
    .composer/auth.json .config/composer/auth.json .nuget/NuGet/NuGet.Config .huggingface/token
    .cache/huggingface/token .cache/huggingface/stored_tokens .kaggle
"""
_LOGINS = """
    .config/gh .config/hub .config/glab-cli .config/git/credentials .config/github-copilot .subversion/auth .pgpass
    .my.cnf .mylogin.cnf .authinfo .password-store .pki .local/share/keyrings .local/share/kwalletd .Xauthority
    Library/Keychains .claude/.credentials.json .claude.json .codex/auth.json .gemini/oauth_creds.json
"""
_HISTORIES = """
    .history .sh_history .ash_history .python_history .node_repl_history .psql_history .mysql_history .mariadb_history
    .sqlite_history .rediscli_history .irb_history .dbshell .mongodb .histfile .zhistory .zsh_sessions .bash_sessions
    .local/share/fish/fish_history .local/share/atuin .local/share/powershell/PSReadLine .config/nushell/history.txt
    .ipython/profile_default/history.sqlite .lesshst .viminfo
"""
_BROWSERS = """
    .mozilla .config/mozilla .librewolf .thunderbird .config/google-chrome .config/google-chrome-beta
    .config/google-chrome-unstable .config/chromium .config/BraveSoftware .config/microsoft-edge .config/vivaldi
    .config/opera snap/firefox snap/chromium .var/app/org.mozilla.firefox .var/app/com.google.Chrome
    .var/app/org.chromium.Chromium Library/Safari Library/Cookies
"""
_MAC_BROWSERS = ("Google/Chrome", "Chromium", "Firefox", "BraveSoftware", "Microsoft Edge", "Arc", "Vivaldi")

# Secret in any user's home folder.
IN_HOME = frozenset(
    [
        *f"{_CLOUD} {_CLUSTERS} {_REGISTRIES} {_LOGINS} {_HISTORIES} {_BROWSERS}".split(),
        *(f"Library/Application Support/{browser}" for browser in _MAC_BROWSERS),
    ]
)

_SYSTEM = """
    /etc/shadow /etc/shadow- /etc/gshadow /etc/gshadow- /etc/master.passwd /etc/security/opasswd
    /var/backups/shadow.bak /var/backups/gshadow.bak /var/db/dslocal /etc/krb5.keytab /etc/ssl/private
    /etc/pki/tls/private /etc/dropbear /etc/wireguard /etc/letsencrypt/archive /etc/letsencrypt/accounts
    /etc/kubernetes /etc/rancher /run/secrets
"""
SYSTEM = (*_SYSTEM.split(), "/.vol")  # under the last, macOS opens any file by its inode

# The files of the project's own `.co/` that its commands can open. git needs the second.
PUBLIC_SETTINGS = ("host.yaml", ".gitignore")

# Holds host keys, which NAMES describes, beside files that anyone may read.
HOST_KEYS_FOLDER = "/etc/ssh"

# Every other device is a disk, memory or somebody's terminal.
HARMLESS_DEVICES = frozenset({"/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom"})
